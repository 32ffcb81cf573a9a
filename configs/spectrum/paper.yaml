# The paper's spectrum analysis, from SYNTHIA's objects to ImageNet: dafrcnn spectrum --config <this file>.
# The paper gives the model, epochs, optimizer and classes. The sizes here are ours.
SPECTRUM:
  MODEL: resnet101.tv_in1k
  EPOCHS: 100
  LR: 0.0001
  CLASSES: [person, car, bus, motorbike, bike]
  CROP_SIZE: 224
  CROPS_PER_CLASS: 1000
  REPEATS: 1
INPUT:
  MIN_SIZE_TEST: 500
