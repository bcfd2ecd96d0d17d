# Copy to .github/workflows/data.yml. Set the repository variable XRAYPREP_URL to where you keep
# xrayprep, in pip's form: git+https://...
name: data
on: [push, pull_request]
permissions:
  contents: read
jobs:
  validate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "xrayprep[dicom] @ $XRAYPREP_URL"
        env:
          XRAYPREP_URL: ${{ vars.XRAYPREP_URL }}
      - run: xrayprep validate data --format github
