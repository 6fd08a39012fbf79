# The data of MSRS: day, then real night, with a long-tailed class distribution.
# Requires `--set data_root=DIR`, the directory that contains MSRS/.
# The `labels` of a target are read only by `control: all-labels`.
classes: [background, car, person, bike, curve, car stop, guardrail, cone, bump]
source:
  images: ${data_root}/MSRS/day/train
  labels: ${data_root}/MSRS/day/trainannot
  val: {images: "${data_root}/MSRS/day/val", labels: "${data_root}/MSRS/day/valannot"}
targets:
  - name: night
    images: ${data_root}/MSRS/night/train
    labels: ${data_root}/MSRS/night/trainannot
    val: {images: "${data_root}/MSRS/night/val", labels: "${data_root}/MSRS/night/valannot"}
