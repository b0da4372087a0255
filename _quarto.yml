project:
  type: website

format:
  html:
    theme: default
    css: styles.css
    toc: true
    html-math-method: katex
    tbl-colwidths: false
    grid:
      body-width: 960px

website:
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - text: Start
        href: index.ipynb
      - section: How to
        contents:
          - how_to/own_data.ipynb
          - how_to/new_site.ipynb
          - how_to/existing_learner.ipynb
          - how_to/choosing.ipynb
          - how_to/slurm.ipynb
          - how_to/new_method.ipynb
          - how_to/domainbed.ipynb
      - section: The course
        contents:
          - 16_domain_shift.ipynb
          - 17_why_erm_fails.ipynb
          - 23_dfp.ipynb
          - 30_adversarial.ipynb
          - 40_similarity.ipynb
          - 41_shift.ipynb
          - 42_explain.ipynb
          - 65_selection.ipynb
      - section: Reference
        contents:
          - 90_cli.ipynb
          - 50_recipes.ipynb
          - 39_callbacks.ipynb
          - 51_runs.ipynb
      - section: Measured
        contents:
          - 70_accuracy.ipynb
          - 71_measured_speed.ipynb
          - 72_colored_mnist.ipynb
          - 73_why.ipynb
      - section: The rest of the source
        contents:
          - section: Data
            contents:
              - 00_core.ipynb
              - 01_images.ipynb
              - 02_tables.ipynb
              - 03_drawing.ipynb
              - 04_datasets.ipynb
              - 05_pixels.ipynb
              - 06_splits.ipynb
              - 07_augment.ipynb
              - 08_domains.ipynb
              - 09_data.ipynb
          - section: Models
            contents:
              - 10_models.ipynb
              - 11_sites.ipynb
              - 12_folding.ipynb
              - 13_speed.ipynb
              - 14_inference.ipynb
              - 15_ranks.ipynb
          - section: Methods
            contents:
              - 19_replay.ipynb
              - 20_passes.ipynb
              - 21_method.ipynb
              - 22_noise.ipynb
              - 31_penalties.ipynb
              - 32_mixing.ipynb
              - 33_heads.ipynb
              - 34_gradients.ipynb
              - 35_averaging.ipynb
          - section: One run
            contents:
              - 49_metrics.ipynb
              - 52_scores.ipynb
              - 53_checkpoints.ipynb
              - 54_experiments.ipynb
              - 55_predict.ipynb
              - 56_evaluation.ipynb
              - 57_export.ipynb
              - 58_markup.ipynb
              - 59_run_page.ipynb
          - section: Many runs
            contents:
              - 60_plans.ipynb
              - 61_presets.ipynb
              - 62_jobs.ipynb
              - 63_sweep.ipynb
              - 64_records.ipynb
              - 66_findings.ipynb
              - 67_report.ipynb
              - 68_inspection.ipynb
              - 69_deploy.ipynb
          - section: The benchmark
            contents:
              - 80_plain.ipynb
              - 81_timing.ipynb
              - 82_benchmark.ipynb

metadata-files: [nbdev.yml]
