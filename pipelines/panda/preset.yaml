# ISUP grading of prostate biopsies.
params:
  data: {label_column: isup_grade, ordinal: true}
  split: {stratify: [data_provider]}
  views: {budget: 128, cap: 512}
  train: {cvar: {environment: data_provider}}
  evaluate:
    selectors: [stripe(128)]
    aggregation: [1, 2, 3, 5, 10, 20]
    cap_check: true
    # The paper adds `label`, which makes the intervals conditional on the mix of grades.
    strata: [data_provider]
    by: [data_provider]

# The challenge's train.csv names no patients, so there, and only there, each slide counts as one.
challenge_table: {columns: [image_id, data_provider, isup_grade], id_pattern: "[0-9a-f]{32}"}

full:
  train:
    objectives:
      - reference
      - deletion
      - matched
      - worst
      - matched+cvar
      - matched+teacher
      - matched+cvar+teacher
      - matched-window
      - matched+cvar-window
    probe_objectives: [reference, matched, worst]
    batch_size: 8
  evaluate: {in_full: [reference]}

simulated:
  data:
    features: work/prepared/simulated/features
    labels: work/prepared/simulated/labels.csv
  train: {seeds: [3407, 2027, 17], epochs: 15, batch_size: 8, learning_rate: 0.005, hidden: 32, attention: 16}
  evaluate:
    scan: {size: 128}
    plan: {tolerance: 0.05, sizes: [8, 16, 32, 64, 128, 256, 384], window: 128}

cohort: {kind: graded, slides: 500}
