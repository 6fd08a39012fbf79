"""How a network learns: data, models, methods, retention, evaluation and inference."""
