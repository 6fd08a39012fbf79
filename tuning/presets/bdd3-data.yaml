# The data of BDD-3: clear weather, then real night, rain and snow from BDD100K.
# Requires `--set data_root=DIR`, the directory that contains BDD/.
# The `labels` of a target are read only by `control: all-labels`.
classes: cityscapes
source:
  images: ${data_root}/BDD/clear/train
  labels: ${data_root}/BDD/clear/trainannot
  val: {images: "${data_root}/BDD/clear/val", labels: "${data_root}/BDD/clear/valannot"}
targets:
  - name: night
    images: ${data_root}/BDD/night/train
    labels: ${data_root}/BDD/night/trainannot
    val: {images: "${data_root}/BDD/night/val", labels: "${data_root}/BDD/night/valannot"}
  - name: rain
    images: ${data_root}/BDD/rain/train
    labels: ${data_root}/BDD/rain/trainannot
    val: {images: "${data_root}/BDD/rain/val", labels: "${data_root}/BDD/rain/valannot"}
  - name: snow
    images: ${data_root}/BDD/snow/train
    labels: ${data_root}/BDD/snow/trainannot
    val: {images: "${data_root}/BDD/snow/val", labels: "${data_root}/BDD/snow/valannot"}
