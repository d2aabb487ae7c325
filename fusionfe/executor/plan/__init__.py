"""How a nest is laid over threads and blocks: what it needs (`Work`), a choice (`Plan`), and what follows."""
