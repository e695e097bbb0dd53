"""What projects own and may own: models, datasets, keys and quotas."""
