# The paper's eight models, and four on CLIP, in 5-fold cross-validation on ArtPhoto.
base: base.yaml
data:
  folds: 5
variants:
  AlexNet CE: {base: alexnet.yaml, model: &ce {gamma: 0, class_weights: false}}
  AlexNet focal: {base: alexnet.yaml, model: &plain {class_weights: false}, trainer: &fixed {callbacks: []}}
  AlexNet weighted: {base: alexnet.yaml, trainer: *fixed}
  AlexNet rising: {base: alexnet.yaml}
  ResNet-50 CE: {base: resnet50.yaml, model: *ce}
  ResNet-50 focal: {base: resnet50.yaml, model: *plain, trainer: *fixed}
  ResNet-50 weighted: {base: resnet50.yaml, trainer: *fixed}
  ResNet-50 rising: {base: resnet50.yaml}
  CLIP CE: {base: clip.yaml, model: *ce}
  CLIP weighted: {base: clip.yaml}
  CLIP rising: {base: clip.yaml, model: {gamma: 1.6}}
  CLIP without prompts: {base: clip.yaml, model: {prompts: []}}
contrasts:
  AlexNet, the full method against CE: {AlexNet rising: 1, AlexNet CE: -1}
  AlexNet, class weights: {AlexNet weighted: 1, AlexNet focal: -1}
  AlexNet, rising gamma: {AlexNet rising: 1, AlexNet weighted: -1}
  ResNet-50, the full method against CE: {ResNet-50 rising: 1, ResNet-50 CE: -1}
  ResNet-50, class weights: {ResNet-50 weighted: 1, ResNet-50 focal: -1}
  ResNet-50, rising gamma: {ResNet-50 rising: 1, ResNet-50 weighted: -1}
  CLIP, the full method against CE: {CLIP rising: 1, CLIP CE: -1}
  CLIP, prompts: {CLIP weighted: 1, CLIP without prompts: -1}
  CLIP against ResNet-50: {CLIP weighted: 1, ResNet-50 rising: -1}
