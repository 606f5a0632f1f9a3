//! Weftlink's collective plans, their executor and the reduction kernels.

mod reduce;

pub use reduce::{DataType, Element, Op};
