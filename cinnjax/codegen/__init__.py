"""Loop IR to LLVM: one scalar emitter and one set of elementary functions, for the CPU and the GPU."""
