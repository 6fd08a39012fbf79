# DAWN-3: CamVid-4's source, then real rain, fog and snow, scored as vehicle IoU against boxes.
# Requires `--set data_root=DIR`, the directory that contains CamVid/ and DAWN/.
base: small
classes: camvid
score_on: test
source:
  images: ${data_root}/CamVid/train
  labels: ${data_root}/CamVid/trainannot
  include: [0006R0*, 0016E5*]
  val: {images: "${data_root}/CamVid/val", labels: "${data_root}/CamVid/valannot"}
targets:
  - name: rain
    images: ${data_root}/DAWN/rain/train
    val:
      images: ${data_root}/DAWN/rain/val
      boxes: ${data_root}/DAWN/rain/val_boxes
      label_map: &vehicles {car: car, truck: car, bus: car}
  - name: fog
    images: ${data_root}/DAWN/fog/train
    val:
      images: ${data_root}/DAWN/fog/val
      boxes: ${data_root}/DAWN/fog/val_boxes
      label_map: *vehicles
  - name: snow
    images: ${data_root}/DAWN/snow/train
    val:
      images: ${data_root}/DAWN/snow/val
      boxes: ${data_root}/DAWN/snow/val_boxes
      label_map: *vehicles
