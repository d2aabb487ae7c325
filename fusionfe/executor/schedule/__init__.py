"""How a nest lies on the GPU: the free choices (`Schedule`), and all that follows from them (`Geometry`)."""
