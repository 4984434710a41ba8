"""Where ticks are kept: the schema, the COPY writer, spill files and retention."""
