"""Run and sweep directories, checkpoints, fingerprints and format migrations."""
