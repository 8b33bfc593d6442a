# From a case's images to its report, among the reports of its own hospital.
params:
  data:
    exclude: {bags_under: 2}
    reports: {gallery: hospital}
  split: {stratify: [hospital], test: 0.217, validation: 0.277}
  views: {budget: 1, policies: [keep(0.5), budget(1)]}
  train: {seeds: [3407, 2027, 17], batch_size: 64}
  select: {draws: 5}
  evaluate:
    draws: 5
    strata: [hospital]
    by: [hospital]
    in_full: [reference]

full:
  train: {objectives: [reference, deletion, matched]}

simulated:
  data:
    features: work/prepared/simulated/features
    labels: work/prepared/simulated/labels.csv
    reports:
      texts: work/prepared/simulated/reports.csv
      embeddings: work/prepared/simulated/report_embeddings.npz
  train: {alphas: [0.25, 1], epochs: 12, batch_size: 32, learning_rate: 0.005, hidden: 64, attention: 16}

cohort: {kind: reports, slides: 900}
