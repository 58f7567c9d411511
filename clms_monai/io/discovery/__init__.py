"""Discovery of cases in manifests, directories and PACS exports."""
