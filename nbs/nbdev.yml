project:
  output-dir: _docs

website:
  title: "dfp_nb"
  site-url: "/"
  description: "Train image classifiers that work on domains they have never seen"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
