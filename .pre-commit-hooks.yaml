- id: xrayprep-validate
  name: xrayprep validate
  description: Check images and labels, and look for leaks between splits.
  entry: xrayprep validate
  language: python
  # The hook has an environment of its own, to which `pip install` in a terminal adds nothing.
  additional_dependencies: [".[dicom]"]
  # Leaks are found between files, so the whole folder is checked rather than the changed files.
  args: [data]
  pass_filenames: false
  always_run: true
