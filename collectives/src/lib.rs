//! Weftlink's collective plans, their executor and the reduction kernels.
