"""The keys that this package adds to Detectron2's config. The defaults are the papers' values, switched off."""

import torch
from detectron2.config import CfgNode


def find_device() -> str:
    """The fastest device on this machine."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_da_config(cfg: CfgNode) -> None:
    """Add the domain adaptation keys to `cfg`, and set MODEL.DEVICE to a device that exists."""
    # The version of the run directory, and the preset that dafrcnn adapt started from. Not settings.
    cfg.RUN_FORMAT = 5
    cfg.PRESET = ""

    cfg.MODEL.DEVICE = find_device()
    # "float32", "bfloat16", "float16", or "auto" for the fastest that the hardware has natively.
    cfg.MODEL.PRECISION = "auto"
    # The detector's classes, in the order of its outputs. Left empty, they are the source's.
    cfg.MODEL.CLASS_NAMES = []
    # The classes of MODEL.WEIGHTS, in their order. Those that the detector has too start from their trained rows.
    cfg.MODEL.WEIGHTS_CLASSES = []
    # The rules of DATASETS.CLASS_MAP that came with MODEL.WEIGHTS. Unlike the others, they need not match a class.
    cfg.MODEL.WEIGHTS_CLASS_MAP = ()
    # Classes that the detector has first, whether or not the source has them. `--weights RUN` sets the run's.
    cfg.MODEL.INHERITED_CLASSES = []
    # For each class, the median square root of its boxes' area after the training resize, or 0. Not a setting.
    cfg.MODEL.OBJECT_SIZES = []
    # The median factor by which the training resize enlarges a source image, or 0 if it is unknown. Not a setting.
    cfg.MODEL.SOURCE_SCALE = 0.0
    # The timm model that the backbone build_timm_fpn_backbone puts under its FPN.
    cfg.MODEL.BACKBONE.TIMM_NAME = ""

    # The unlabelled domain. Like DATASETS.TRAIN (the source) and DATASETS.TEST: registered names or paths.
    cfg.DATASETS.TARGET = ()
    # Of a larger target dataset, only a fixed sample of this many images is checked and used. 0: all.
    cfg.DATASETS.TARGET_LIMIT = 0
    # Target images that have labels: a few of your own, or scored detections of a larger model. Each step takes
    # half as many of them as of the source.
    cfg.DATASETS.TARGET_LABELLED = ()
    # "OLD=NEW" rules for the classes of every labelled dataset. Several may fraction a NEW; "OLD=" drops a class.
    cfg.DATASETS.CLASS_MAP = ()
    # Each dataset is a site. A site is drawn in proportion to its image count to the power of 1 - SITE_BALANCE, times
    # its weight, which is 1 unless a "NAME=WEIGHT" entry of SITE_WEIGHTS gives another.
    cfg.DATASETS.SITE_BALANCE = 0.5
    cfg.DATASETS.SITE_WEIGHTS = ()
    # With several targets, each one's [name, image width, image height, MIN_SIZE_TEST, MAX_SIZE_TEST]. Not a setting.
    cfg.INPUT.SITE_TEST_SIZES = []

    # How an image of more than 8 bits is mapped to 0..255: "robust", over its range without hot pixels and no-data
    # values, or "min-max".
    cfg.INPUT.PIXEL_MAPPING = "robust"
    # Crop each target image at random to the size of its batch's source images. The source is then never padded
    # out to the target's shape, which saves time.
    cfg.INPUT.CROP_TARGET = False
    # Train on random windows of at most this height and width, most of them on an object. 0: on whole images.
    cfg.INPUT.WINDOW = 0
    # Resize every image as if its short side were this many pixels, whatever its size. 0: by its own size.
    cfg.INPUT.TILE_SIZE_TRAIN = 0
    # The same at test time, with detection in tiles. 0: resize each image whole. -1: choose from the images.
    cfg.INPUT.TILE_SIZE_TEST = -1
    # Scale each training image by up to this factor, up or down. What outgrows the usual size is cropped.
    cfg.INPUT.SCALE_JITTER = 1.0
    # Make source images of this many tiles across and down, each from another image, where the objects fit a tile.
    cfg.INPUT.MOSAIC = 1
    # The fraction of source images that are given the mean and spread of colour of a random target image.
    cfg.INPUT.TARGET_COLOURS = 0.0
    # The fraction of the other training images whose contrast, colour, focus and noise are redrawn.
    cfg.INPUT.DISTORTION = 0.0
    # The fraction of gray training images whose polarity is inverted.
    cfg.INPUT.INVERSION = 0.0
    # The fraction of training images and tiles that are drawn by class, so that rare classes come more often.
    cfg.INPUT.CLASS_BALANCE = 0.0

    # Settings that follow the source's images and boxes. A later config file or override that sets such a value
    # itself turns its switch off.
    fit = cfg.FIT = CfgNode({"IMAGE_SIZE": False, "ANCHORS": False, "DETECTIONS": False, "STEPS": False})
    # Before self-training, scale the test size so that the target's objects have MODEL.OBJECT_SIZES.
    fit.TARGET_SCALE = False
    # Images grow until nine objects in ten measure SMALL_OBJECT pixels, up to a long side of MAX_SIDE. Training
    # then takes windows, of WINDOW times the short side that the preset had.
    fit.SMALL_OBJECT = 16
    fit.MAX_SIDE = 2048
    fit.WINDOW = 1.25
    # Training lasts EPOCHS passes over the source, or up to twice as long in windows, within STEP_RANGE steps.
    fit.EPOCHS = 12
    fit.STEP_RANGE = [2000, 30000]
    # The fraction of that length that the run takes. A short continuation of a run lowers it.
    fit.STEP_FRACTION = 1.0

    # A running average of the detector's weights, over about the last MEMORY of the steps so far. It is the result.
    teacher = cfg.TEACHER = CfgNode({"ENABLED": False, "MEMORY": 0.1})
    # After the first BURN_IN of the steps, that average also labels target images for the detector to learn from.
    teacher.SELF_TRAIN = False
    teacher.BURN_IN = 0.5
    # A class is self-trained once its best detections score THRESHOLD. A detection from POSITIVE_RATIO times that
    # reference score is an object, and one below DOUBT times it is background. Those between the two are ignored.
    teacher.THRESHOLD = 0.7
    teacher.POSITIVE_RATIO = 0.85
    teacher.DOUBT = 0.6
    # The fraction of target tiles that source objects are pasted onto.
    teacher.PASTE_FRACTION = 0.6
    # The fraction of target tiles that are centred on a detection that is taught as background.
    teacher.HARD_NEGATIVE_FRACTION = 0.3
    # The steps after the burn-in are divided into ROUNDS. Each starts by labelling target images: as many as hold
    # LABELLING_BUDGET times the pixels that the round trains on.
    teacher.ROUNDS = 4
    teacher.LABELLING_BUDGET = 2.0
    # The fraction of training images and tiles that come from the target after the burn-in.
    teacher.TARGET_FRACTION = 0.5
    # It is scored without target labels at CHECKS steps, from the end of the burn-in to the last. The result is the
    # latest state whose score is within the fraction TOLERANCE of the best.
    teacher.CHECKS = 3
    teacher.TOLERANCE = 0.1

    # Frequency-space randomization of the source images. It combines with any of the DA switches.
    fsdr = cfg.INPUT.FSDR = CfgNode({"ENABLED": False})
    # The fraction of source images that are randomized.
    fsdr.PROBABILITY = 0.5
    # Which of the 64 rings, as [first, last] pairs. Ring 0 holds the mean, and ring 63 the finest detail.
    # Left empty: the paper's [[0, 1], [32, 63]] if there are REFERENCES, and all rings if not.
    fsdr.RINGS = []
    # Image directories or datasets to borrow spectra from. Left empty, each image's reference is a restyled copy of it.
    fsdr.REFERENCES = ()
    # FSDR-SL: instead of RINGS, randomize the LEARNED_COUNT rings that make the detector most uncertain.
    fsdr.LEARN_RINGS = False
    fsdr.LEARNED_COUNT = 34

    # "SGD", "AdamW", or "Muon", which orthogonalizes the updates of hidden layers and uses AdamW for the rest.
    cfg.SOLVER.OPTIMIZER = "SGD"
    # The learning rate of the pretrained network under the FPN, as a multiple of SOLVER.BASE_LR.
    cfg.SOLVER.TRUNK_LR_FACTOR = 1.0
    # Target images per step. 0: as many as SOLVER.IMS_PER_BATCH, which counts source images.
    cfg.SOLVER.TARGET_IMS_PER_BATCH = 0
    # Take each process's batch in this many parts, for the same update in less memory.
    cfg.SOLVER.ACCUMULATE = 1
    # How many checkpoints are kept, besides the final model.
    cfg.SOLVER.CHECKPOINTS_KEPT = 2

    # "coco", or "voc07" for the papers' 11-point AP.
    cfg.TEST.METRIC = "coco"
    # For an image that fills TEST.DETECTIONS_PER_IMAGE, that limit and the proposals grow by up to this factor.
    cfg.TEST.DETECTION_GROWTH = 1
    # Leave a test set's classes that the detector lacks out of the mean, as the benchmarks do. Otherwise they score 0.
    cfg.TEST.IGNORE_UNKNOWN_CLASSES = False

    da = cfg.DA = CfgNode()
    # The backbone maps that are aligned, as the network under the FPN names them. Empty: its finest and its coarsest.
    da.EARLY_FEATURE = ""
    da.LAST_FEATURE = ""
    # Names in DOMAIN_LOSS_REGISTRY: the user's own losses, which get both domains' features.
    da.CUSTOM_LOSSES = []
    # The fraction of training over which every gradient reversal grows from 0 to its full strength.
    da.RAMP = 0.0
    # The learning rate of the discriminators and the ICR head, as a multiple of SOLVER.BASE_LR.
    da.LR_FACTOR = 1.0

    # For each discriminator, WEIGHT scales its loss, REVERSAL scales the reversed gradient that it sends to
    # the detector, and DIMS are the widths of its hidden layers.
    # DA-Faster: every location of the last map, every region, and the agreement of the two.
    da.IMAGE = CfgNode({"ENABLED": False, "WEIGHT": 0.1, "REVERSAL": 0.1, "DIMS": [512]})
    da.INSTANCE = CfgNode({"ENABLED": False, "WEIGHT": 0.1, "REVERSAL": 0.1, "DIMS": [1024, 1024]})
    da.CONSISTENCY = CfgNode({"ENABLED": False, "WEIGHT": 0.1})
    # Strong-weak alignment: every location of the early map, and the last map as a whole, with a focal loss.
    # CONTEXT appends the discriminator's pooled features to every region's, at test time too.
    da.LOCAL = CfgNode({"ENABLED": False, "WEIGHT": 1.0, "REVERSAL": 1.0, "DIMS": [256, 128], "CONTEXT": False})
    # The layers under the local discriminator learn at this multiple of the rest of the trunk's rate.
    da.LOCAL.LR_BOOST = 1.0
    da.GLOBAL = CfgNode({"ENABLED": False, "WEIGHT": 1.0, "REVERSAL": 1.0, "DIMS": [512, 128, 128], "CONTEXT": False})
    da.GLOBAL.GAMMA = 5.0
    # Categorical regularization: image-level classification, and its use to weigh the instance loss.
    da.ICR = CfgNode({"ENABLED": False, "WEIGHT": 1.0})
    da.CCR = CfgNode({"ENABLED": False})

    # The spectrum analysis (dafrcnn spectrum). Training does not read these.
    spectrum = cfg.SPECTRUM = CfgNode()
    # The [first, last] groups of rings that are rejected in turn.
    spectrum.GROUPS = [[0, 0], [1, 1], [2, 3], [4, 7], [8, 15], [16, 31], [32, 63]]
    # The classifier, by its name in timm, and how Adam trains it.
    spectrum.MODEL = "resnet18.tv_in1k"
    spectrum.PRETRAINED = True
    spectrum.EPOCHS = 2
    spectrum.LR = 1e-4
    spectrum.BATCH_SIZE = 32
    # Each group's accuracy is the mean of this many classifiers.
    spectrum.REPEATS = 3
    # Left empty: every class that both domains have.
    spectrum.CLASSES = []
    # How many objects of each class are drawn from each domain, and the side of the square they are resized to.
    spectrum.CROPS_PER_CLASS = 100
    spectrum.CROP_SIZE = 64
