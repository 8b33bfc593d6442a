# Lung cancer subtype: trained on TCGA, and audited on CPTAC, which goes under data.external.
params:
  data: {classes: [LUAD, LSCC]}
  views: {budget: 128}
  evaluate:
    aggregation: [1, 2, 3, 5, 10, 20]
    level: patient

hints:
  external: >-
    No external cohort is set. To audit one, edit data.external in params.yaml:
    {cptac: {features: DIR, labels: TABLE}}.

full:
  train:
    objectives: [reference, matched, worst, matched+cvar+teacher]
    probe_objectives: [reference, matched, worst]
    batch_size: 8

simulated:
  data:
    features: work/prepared/simulated/features
    labels: work/prepared/simulated/labels.csv
    external:
      second-site:
        features: work/prepared/simulated/external/features
        labels: work/prepared/simulated/external/labels.csv
  train: {seeds: [3407, 2027, 17], alphas: [0.25, 1], epochs: 8, batch_size: 8, learning_rate: 0.005, hidden: 32, attention: 16}

cohort: {kind: diffuse, slides: 300}
