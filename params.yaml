# The settings of this study. Edit them, then run `dvc repro`: only the work that a change touches
# is redone. Paths are relative to this directory, `null` means "not set", and an unknown key is an error.
#
# A bag is the patch features of one slide. A selector, such as window(128), picks some of its
# patches, and what it picks is a view. The reference view is the whole bag. The policies are the few
# selectors that the study trains under and compares by.

# MLflow's experiment and the registered model take this name. On a shared server it must be unique.
name: bagshift

# Fill in this section only if you have no features yet.
prepare:
  # The settings of a simulated cohort, which is written to work/prepared/simulated.
  simulation: data/simulation.yaml
  # A directory of slides to extract features from. Then set data.features to work/prepared/extracted.
  slides: null
  # The extraction settings, such as {encoder: "hf-hub:MahmoodLab/UNI2-h"}. Add mask_method: otsu
  # for the paper's tissue mask, or mpp_table: FILE for slides with missing or wrong resolutions.
  extract: null

data:
  # A directory with one feature file for each slide, and a CSV, TSV or xlsx table that describes them.
  features: work/prepared/simulated/features
  labels: work/prepared/simulated/labels.csv
  # What the model predicts: classification, ordinal, regression or survival. Unset, it is classes.
  task: null
  # The table's columns. Where one is unset, its usual names are recognised.
  label_column: isup_grade
  id_column: null
  split_column: null
  # The study splits by patient. If each slide is from a different patient, name the slide column.
  patient_column: null
  # For survival, name the time, and either the column that is 1 for an event or the one that is 1
  # for a censored patient.
  time_column: null
  event_column: null
  censored_column: null
  # One of CLAM's split files, to use in place of a split column.
  splits: null
  # STAMP's table of slides, where `labels` is its table of patients.
  slide_table: null
  # The classes in order. Grades that are words need this, and so do two classes that are words.
  classes: null
  # Whether the classes are ordered grades.
  ordinal: true
  # With `patient`, all the slides of a patient are joined into one bag.
  bag: slide
  # Whether to leave out slides that have no file, and slides whose label is not among `classes`.
  skip_missing: false
  skip_other_classes: false
  # The distance between patches, the side of a patch, and the micrometres in a pixel. Set them only
  # if the files store none, or wrong ones.
  step: null
  footprint: null
  mpp: null
  # A directory of lesion annotations, and a table of which images show the diagnosis. Training never
  # sees either.
  annotations: null
  evidence: null
  # Cases to leave out before splitting.
  exclude:
    # Those whose rows in the table disagree on the label.
    several_labels: false
    # Those of a class with fewer patients than this, and those with fewer patches than this.
    classes_under: 0
    bags_under: 0
  # To retrieve reports instead of predicting labels, give {texts: TABLE, encoder: MODEL} or
  # {embeddings: NPZ}. With `gallery: COLUMN`, a report competes only within its value of that column.
  reports: null
  # Cohorts to audit and never train on, such as {cptac: {features: DIR, labels: TABLE}}.
  external: {}

split:
  seed: 3407
  # Whether to honour a split that the table gives, and draw only the sets that it lacks.
  given: true
  # The fraction of all patients to test on, and the fraction of the others to validate on.
  test: 0.2
  validation: 0.2
  # With evaluate.adaptive, the fraction of training patients set aside to calibrate the rule.
  calibration: 0.25
  # A number of folds, to cross-validate instead. Each fold is tested once, and validates once.
  folds: null
  # Columns to balance between the sets, beside the label.
  stratify: [data_provider]
  # A column, such as the hospital, whose every value gets models of its own.
  per: null

views:
  # The number of patches that budget() and window() keep.
  budget: 128
  # The most patches in a reference view. Larger bags are sampled down. Unset, all are used.
  cap: 512
  # Unset, the policies are keep(0.75), keep(0.5), and a budget and a window of the size above.
  policies: null

train:
  # One of attention, clam_sb, clam_mb, dsmil, transmil, transmil_no_ppeg, vit and mlp. Or your
  # own torch module, as file.py:Factory or package.module:Factory.
  architecture: attention
  # The factory's keywords, such as {dim: 1024}. Under a factory's name, they are for it alone.
  model_args: {}
  # A checkpoint to fine-tune, which is also audited as the baseline. It determines the architecture,
  # unless that is your own module: then it is that module's state_dict.
  init_checkpoint: null
  # What that checkpoint or module does not record, as for bagshift.load_model.
  loading:
    trust_code: false
    nystrom: null
    average: null
    probabilities: null
  # Each configuration is trained once with each seed.
  seeds: [3407, 2027, 17]
  # `reference` trains on whole bags, and `matched` adds the mean loss under the policies. Others are
  # deletion, worst, matched+cvar, matched+teacher and matched-window.
  objectives: [reference, matched]
  # Alpha is the weight of the policies' loss. `matched` tries each of these values.
  alphas: [0.25, 0.5, 1.0, 2.0, 4.0]
  # The other objectives, and the probes, use this one.
  fixed_alpha: 0.5
  # Further settings to try, such as {learning_rate: [0.001, 0.005], hidden: [32, 64]}. Every objective
  # tries every combination, and keeps the one that is best on the validation slides.
  sweep: {}
  # Further architectures or factories to train from scratch and compare, such as [clam_sb, dsmil],
  # and the objectives to train them with.
  probes: []
  probe_objectives: [reference, matched]
  # The policies to train under, if they are not those of views.policies.
  policies: null
  # Of all the epochs, the one that is best on the validation slides is kept.
  epochs: 15
  # The number of slides in a step. The objectives worst and +cvar need at least 8.
  batch_size: 8
  learning_rate: 0.005
  weight_decay: 0.0001
  # The widths of the patch embedding and of the attention layer, in a new built-in model.
  hidden: 32
  attention: 16
  dropout: 0.0
  # Whether to weight each class by the inverse of its frequency.
  class_weights: false
  # The temperature of the contrastive loss. Only retrieval uses it.
  temperature: 0.07
  # Training may use bfloat16. Audits always run in float32.
  precision: float32
  # The CPU threads of one run. The last bits of the weights depend on this number.
  threads: 1
  # +cvar adds the extra loss of the groups that suffer most. A group is one policy within one value
  # of the column `environment`, and `share` is the fraction of the groups that counts.
  cvar:
    weight: 0.5
    share: 0.5
    environment: data_provider
  # +teacher pulls each view's prediction towards what a moving average of the model predicts from
  # the whole bag.
  teacher:
    weight: 0.5
    decay: 0.99

select:
  # How many random views of each validation slide are scored under each policy.
  draws: 10

evaluate:
  # How many random views of each test slide are scored under each selector.
  draws: 10
  # Further metrics for a classifier, among auprc, f1, accuracy, brier and ece.
  metrics: []
  # The number of bootstrap replicates behind each interval. With 0 there are no intervals.
  bootstrap: 2000
  # The seed of the views and of the bootstrap.
  seed: 0
  # Selectors to audit beside the policies. Put quotes around any that holds a comma.
  selectors: [stripe(128)]
  # Whether to audit each selector's control too, which keeps as many patches but picks them at random.
  controls: true
  # Numbers of windows to combine, both by joining their patches and by averaging their predictions.
  aggregation: [1, 2, 3, 5, 10, 20]
  # Numbers of the largest pieces of tissue to keep.
  components: []
  # Whether to measure what views.cap costs, by predicting from uncapped bags too.
  cap_check: true
  # Where the model decides: a probability, a value or a risk. For two classes, `youden` or
  # `sensitivity=0.95` chooses it on the validation slides. It is registered with the model.
  threshold: null
  # Of two classes, the one to detect.
  positive: null
  # Whether metrics count each slide or each patient. Training and selection always count bags.
  level: slide
  # Columns whose mix the bootstrap keeps fixed. With none it keeps the mix of unordered classes.
  strata: [data_provider]
  # Columns to break the metrics down by.
  by: [data_provider]
  # The column that holds each positive slide's stage, such as micro or macro.
  stage: null
  # What your annotations call tumour, holes in tumour, and things to ignore, beyond the usual names.
  groups:
    tumour: []
    exclusion: []
    ignore: []
  # Whether to also score the prediction that is averaged over all draws and seeds.
  mean_prediction: false
  # Other objectives that get a whole audit and report of their own.
  in_full: []
  # Predict from every window of this size on every slide, and bound the worst case. Models that
  # need a whole forward pass for each window get `anchors` sampled ones.
  scan: {size: 128, anchors: 256}
  # Find the fewest patches that keep the loss within the tolerance, among budgets and windows of
  # these sizes, and these numbers of joined windows.
  plan: {tolerance: 0.05, sizes: [8, 16, 32, 64, 128, 256, 384], repeats: [1, 2, 3, 5, 10, 20], window: 128}
  # With {risk: 0.05}, calibrate a rule that stops reading a slide early (early exit), and
  # differs from the whole slide at most that often. It is registered with the model, and approval
  # needs it to pass at the gates' smallest tolerance.
  # Setting it takes split.calibration from the training patients, which retrains the study once.
  adaptive: null
  # Release gates, such as {window(128): 0.05}: the most that the chosen checkpoint may lose under a
  # selector. It is registered as `approved` only if it passes them all.
  max_drop: {}
  # Set this only to state that train.init_checkpoint never saw the patients that the study holds out.
  held_out: false
  # Set this only if an external cohort shares ids with the main one by coincidence.
  allow_seen: false

# Where the work runs. A change here redoes nothing.
compute:
  # How many runs train side by side. Unset, it is one for each core, or one on a GPU.
  workers: null
  # The address of a Dask scheduler, to run on a cluster.
  scheduler: null
  # `auto` uses CUDA where it is present. You can also name `cpu` or `cuda:1`.
  device: auto
