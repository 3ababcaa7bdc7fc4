"""Operations that the emitted program is made of, and the target that they are lowered for."""
