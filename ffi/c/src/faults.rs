//! Deadlines, and carrying on after a fault.

use std::ffi::{c_char, c_int};
use std::time::Duration;

use crate::arguments::{self, communicator, give, required};
use crate::communicators::derive;
use crate::result::boundary;
use crate::{weftlink_comm, weftlink_result};

/// Makes another handle to the same communicator, whose blocking calls and waits end after
/// `timeout_ms`. Free it with weftlink_finish(). Communicators and windows that are made through it
/// have the job's timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_with_timeout(
    comm: *const weftlink_comm,
    timeout_ms: u64,
    made: *mut *mut weftlink_comm,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe {
        derive(comm, made, |comm| Ok(Some(comm.with_timeout(Duration::from_millis(timeout_ms)))))
    }
}

/// Fails every message and collective of the communicator, now and later, on every rank, with an error
/// that shows the `reason`. It ends no process. The ranks can then agree or shrink.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_abort(
    comm: *const weftlink_comm,
    reason: *const c_char,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { Ok(communicator(comm)?.abort(arguments::text("reason", reason)?)?) })
}

/// Every rank that lives calls this, and all get the same answer, even if more die meanwhile. It keeps
/// those bits of `*flags` that all survivors have set. `is_lost` is NULL, or has a place for each rank,
/// which gets 1 if that rank has died, finished or become unreachable, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_agree(
    comm: *const weftlink_comm,
    flags: *mut u64,
    is_lost: *mut c_int,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, and `is_lost` is that long.
    boundary(|| unsafe {
        let (comm, flags) = (communicator(comm)?, required("flags", flags)?);
        let agreement = comm.agree(flags.read())?;
        flags.write(agreement.flags);
        for rank in (0..comm.size()).filter(|_| !is_lost.is_null()) {
            is_lost.add(rank).write(agreement.lost.binary_search(&rank).is_ok().into());
        }
        Ok(())
    })
}

/// Makes the communicator of the ranks that are not lost, in the same order. Every rank that lives
/// calls it. One that dies just as they decide is still a member, and the survivors then shrink again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_shrink(
    comm: *const weftlink_comm,
    made: *mut *mut weftlink_comm,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { derive(comm, made, |comm| Ok(Some(comm.shrink()?))) }
}

/// Gives the rank that a member has in the whole job. Errors and flight records name it by that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_job_rank(
    comm: *const weftlink_comm,
    rank: c_int,
    job_rank: *mut c_int,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("job_rank", job_rank), -1, || {
            Ok(communicator(comm)?.job_rank(arguments::rank(rank)?)? as c_int)
        })
    })
}

/// Writes this rank's last collectives and unfinished requests under WEFTLINK_FLIGHT_DIR, as an error
/// does. `weftlink flight` reads those of a job together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_write_flight_record(
    comm: *const weftlink_comm,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { Ok(communicator(comm)?.write_flight_record().map(drop)?) })
}
