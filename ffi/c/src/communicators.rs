//! Making communicators from another.

use std::ffi::{c_char, c_int};
use std::ptr::null_mut;

use weftlink::{Builder, Communicator, Tuning};

use crate::arguments::{self, communicator, give};
use crate::job::builder_with;
use crate::result::{Failed, boundary};
use crate::{weftlink_comm, weftlink_options, weftlink_result};

/// The colour of a rank that wants no part in a split.
pub const WEFTLINK_NO_COLOUR: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// # Safety
/// `comm` is live or null, and `made` can be written or is null.
pub(crate) unsafe fn derive(
    comm: *const weftlink_comm,
    made: *mut *mut weftlink_comm,
    make: impl FnOnce(&Communicator) -> Result<Option<Communicator>, Failed>,
) -> weftlink_result {
    // SAFETY: the caller's promise.
    boundary(|| unsafe {
        give(("made", made), null_mut(), || {
            Ok(make(communicator(comm)?)?.map_or(null_mut(), weftlink_comm::new))
        })
    })
}

/// Makes a communicator of the same ranks, whose messages and collectives are apart from this
/// one's. It is a collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_duplicate(
    comm: *const weftlink_comm,
    made: *mut *mut weftlink_comm,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { derive(comm, made, |comm| Ok(Some(comm.duplicate()?))) }
}

/// Makes a duplicate that has these in place of WEFTLINK_REPRODUCIBLE and WEFTLINK_ALGORITHMS.
/// `algorithms` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_tuned(
    comm: *const weftlink_comm,
    reproducible: c_int,
    algorithms: *const c_char,
    made: *mut *mut weftlink_comm,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        derive(comm, made, |comm| {
            let rules =
                if algorithms.is_null() { "" } else { arguments::text("algorithms", algorithms)? };
            let tuning = Tuning::default().reproducible(reproducible != 0).algorithms(rules);
            Ok(Some(comm.tuned(&tuning?)?))
        })
    }
}

/// Makes a duplicate whose built-in collectives are run by `weftlink offload serve`, on a DPU or a
/// spare core. It is a collective, in which each rank names its own `server`, as "HOST" or
/// "HOST:PORT". Of the options, which may be NULL, only `settings` count.
///
/// Its collectives advance while the program computes, and take only host memory. A timeout or a
/// cancellation fails all that are unfinished. Communicators that are made from it are not offloaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_offload(
    comm: *const weftlink_comm,
    server: *const c_char,
    options: *const weftlink_options,
    made: *mut *mut weftlink_comm,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        derive(comm, made, |comm| {
            let mut builder = Builder::new();
            if !options.is_null() {
                builder = builder_with(arguments::sized("options", options)?.as_ref().settings)?;
            }
            Ok(Some(builder.offload(comm, arguments::text("server", server)?)?))
        })
    }
}

/// Puts the ranks that give the same colour in one communicator, in the order of their keys and
/// then of their ranks here. A rank with WEFTLINK_NO_COLOUR gets NULL. It is a collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_split(
    comm: *const weftlink_comm,
    colour: u64,
    key: i64,
    made: *mut *mut weftlink_comm,
) -> weftlink_result {
    let colour = Some(colour).filter(|&colour| colour != WEFTLINK_NO_COLOUR);
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { derive(comm, made, |comm| Ok(comm.split(colour, key)?)) }
}

/// Makes the communicator of the ranks on this one's host. It is a collective.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_split_by_host(
    comm: *const weftlink_comm,
    made: *mut *mut weftlink_comm,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { derive(comm, made, |comm| Ok(Some(comm.split_by_host()?))) }
}

/// Makes the communicator of these ranks, in this order. Only they call it, with the same list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_subset(
    comm: *const weftlink_comm,
    ranks: *const c_int,
    count: usize,
    made: *mut *mut weftlink_comm,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        derive(comm, made, |comm| {
            let ranks = arguments::array("ranks", ranks, count)?.iter();
            let ranks: Result<Vec<_>, _> = ranks.map(|&rank| arguments::rank(rank)).collect();
            Ok(Some(comm.subset(&ranks?)?))
        })
    }
}
