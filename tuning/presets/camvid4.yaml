# CamVid-4: real photographs, real dusk, and rendered rain, fog and snow.
# Requires `--set data_root=DIR`, the directory that contains train/, trainannot/, val/, ...
base: small
classes: camvid
score_on: test
source:
  images: ${data_root}/train
  labels: ${data_root}/trainannot
  include: [0006R0*, 0016E5*]
  val: &val {images: "${data_root}/val", labels: "${data_root}/valannot"}
targets:
  - name: night
    images: ${data_root}/train
    include: [0001TP*]
    val: {images: "${data_root}/test", labels: "${data_root}/testannot", include: [0001TP*]}
  - &rendered
    name: rain
    weather: rain
    images: ${data_root}/test
    include: [Seq05VD*]
    every: 3
    val: *val
  - {<<: *rendered, name: fog, weather: fog, offset: 1}
  - {<<: *rendered, name: snow, weather: snow, offset: 2}
sweep:
  agent: [none, heuscm]
