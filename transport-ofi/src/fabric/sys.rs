//! libfabric's C interface.

pub(super) use self::generated::*;

#[allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    missing_docs,
    non_camel_case_types,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));
}

/// `FI_ADDR_UNSPEC` and `FI_ADDR_NOTAVAIL`, which are casts that bindgen does not evaluate.
pub(super) const NO_ADDRESS: fi_addr_t = u64::MAX;

/// The status of a post that found no room, and of a queue that is empty.
pub(super) const TRY_AGAIN: isize = -(libc::EAGAIN as isize);

/// `FI_OPT_SHARED_MEMORY_PERMITTED`, which older headers lack.
pub(super) const SHARED_MEMORY_PERMITTED: i32 = 11;

/// Calls a function in one of an object's tables, as libfabric's inline functions do. The result
/// is an `isize`, and negative for an error.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match (*$table).$function {
            Some(function) => function($($argument),*) as isize,
            None => -(libc::ENOSYS as isize),
        }
    };
}
pub(super) use call;
