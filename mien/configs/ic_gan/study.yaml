# The paper's comparison, plus two models. Each trains for 40 epochs on the same images.
base: short.yaml
variants:
  IC-GAN: {base: small.yaml, trainer: {max_epochs: 40}}
  DBN: {module: dbn, model: {lr: 0.0002}}
  GoogLeNet: {module: googlenet, model: {lr: 0.001}}
  Encoder alone: {module: ic_gan_encoder, model: {width: 16}}
  Fine-tuned ferplus:
    base: fast/finetune
    datamodule: intra_class
    data: {dataset: fer2013, size: 48, transforms: null}
    trainer: {max_epochs: 40}
contrasts:
  IC-GAN against DBN: {IC-GAN: 1, DBN: -1}
  IC-GAN against GoogLeNet: {IC-GAN: 1, GoogLeNet: -1}
  IC-GAN against its encoder alone: {IC-GAN: 1, Encoder alone: -1}
  IC-GAN against fine-tuned ferplus: {IC-GAN: 1, Fine-tuned ferplus: -1}
