# The paper's sizes and datasets. The root contains multipie/, jaffe/ and web/ (class directories).
base: base.yaml
data:
  sources:
    multipie: {dataset: multipie, match: _051_, cap: 2000}  # the frontal camera
    jaffe: {dataset: jaffe}
    web: {dataset: folder, crop: true, cap: 2300}
