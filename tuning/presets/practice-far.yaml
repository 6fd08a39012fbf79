# `practice-near` with a long tail: the large classes are one background class.
base: practice-near
classes: [background, pole, sign, fence, car, pedestrian, bicyclist]
seed: 201
source.label_map: &objects
  {0: background, 1: background, 2: pole, 3: background, 4: background, 5: background,
   6: sign, 7: fence, 8: car, 9: pedestrian, 10: bicyclist, 11: ignore}
targets.0.val.label_map: *objects
targets.1.val.label_map: *objects
targets.2.val.label_map: *objects
targets.3.val.label_map: *objects
