"""Operations on the arrays that the driver has, without their nodes."""
