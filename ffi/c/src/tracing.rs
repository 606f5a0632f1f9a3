//! Counters, and the label of trace events.

use std::ffi::{c_char, c_int};

use crate::arguments::{self, bad, communicator};
use crate::result::{Failed, boundary};
use crate::{weftlink_comm, weftlink_result};

/// What has passed between this process and one rank. A collective counts as its messages.
#[repr(C)]
pub struct weftlink_counters {
    /// Set this to `sizeof(weftlink_counters)`.
    pub size: usize,
    /// The sends that have been posted.
    pub messages_sent: u64,
    /// Their lengths.
    pub bytes_sent: u64,
    /// The messages that have arrived or been announced, whether or not they have been received.
    pub messages_received: u64,
    /// Their lengths.
    pub bytes_received: u64,
    /// How often a transport had no room for a post, which was then tried again.
    pub retries: u64,
    /// The sends that now wait for a connection, for credit or for room.
    pub queued_sends: u64,
    /// The receives that now wait for a message from this rank by name.
    pub posted_receives: u64,
    /// The messages that now wait for a receive.
    pub unmatched_messages: u64,
    /// How many rails lead to it: 0 until it is connected.
    pub rails: c_int,
}

/// What has passed over one rail to a rank.
#[repr(C)]
pub struct weftlink_rail_counters {
    /// Set this to `sizeof(weftlink_rail_counters)`.
    pub size: usize,
    /// Whole messages, control messages, segments and writes.
    pub packets_sent: u64,
    /// Their payloads.
    pub bytes_sent: u64,
    /// The same in the other direction, and this process's reads.
    pub packets_received: u64,
    /// Their payloads.
    pub bytes_received: u64,
    /// The packets that were sent again on this rail, because their own had failed.
    pub retries: u64,
    /// How often it has failed while the rank lived.
    pub failures: u64,
    /// How often memory was registered for it.
    pub registrations: u64,
    /// The packets that are now kept until the rank acknowledges them.
    pub unacknowledged_packets: u64,
    /// 1 if it is in use now, and otherwise 0.
    pub is_up: c_int,
    /// The backend and its device, such as "tcp/eth0", cut to fit.
    pub device: [c_char; 64],
}

/// Fills a struct whose first field is its size, which stays as the caller set it.
///
/// # Safety
/// `place` is null, or can be read and written for as many bytes as that field says.
unsafe fn fill<T>(place: *mut T, make: impl FnOnce(usize) -> T) -> Result<(), Failed> {
    // SAFETY: the caller's promise.
    unsafe {
        let place = arguments::sized("counters", place)?;
        place.write(make(place.cast::<usize>().read()));
    }
    Ok(())
}

/// Reads the counters of this process's traffic with `rank`. It makes no progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_get_counters(
    comm: *const weftlink_comm,
    rank: c_int,
    counters: *mut weftlink_counters,
) -> weftlink_result {
    boundary(|| {
        // SAFETY: the caller passes a live communicator.
        let found = unsafe { communicator(comm) }?.counters(arguments::rank(rank)?)?;
        let make = |size| weftlink_counters {
            size,
            messages_sent: found.messages_sent,
            bytes_sent: found.bytes_sent,
            messages_received: found.messages_received,
            bytes_received: found.bytes_received,
            retries: found.retries,
            queued_sends: found.queued_sends,
            posted_receives: found.posted_receives,
            unmatched_messages: found.unmatched_messages,
            rails: found.rails.len() as c_int,
        };
        // SAFETY: the caller has set the size truly.
        unsafe { fill(counters, make) }
    })
}

/// Reads the counters of one rail to `rank`, from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_get_rail_counters(
    comm: *const weftlink_comm,
    rank: c_int,
    rail: c_int,
    counters: *mut weftlink_rail_counters,
) -> weftlink_result {
    boundary(|| {
        // SAFETY: the caller passes a live communicator.
        let rails = unsafe { communicator(comm) }?.counters(arguments::rank(rank)?)?.rails;
        let found = rails.get(rail as usize).ok_or_else(|| {
            bad(format_args!("rail {rail} is out of range: rank {rank} has {}", rails.len()))
        })?;
        let mut device = [0; 64];
        for (place, byte) in device[..63].iter_mut().zip(found.device.bytes()) {
            *place = byte as c_char;
        }
        let make = |size| weftlink_rail_counters {
            size,
            packets_sent: found.packets_sent,
            bytes_sent: found.bytes_sent,
            packets_received: found.packets_received,
            bytes_received: found.bytes_received,
            retries: found.retries,
            failures: found.failures,
            registrations: found.registrations,
            unacknowledged_packets: found.unacknowledged_packets,
            is_up: found.is_up.into(),
            device,
        };
        // SAFETY: the caller has set the size truly.
        unsafe { fill(counters, make) }
    })
}

/// Sets the field `caller` in the trace events of the requests and collectives that this thread
/// starts from now on, so that they can be matched with the program's own. It is 0 at first.
#[unsafe(no_mangle)]
pub extern "C" fn weftlink_set_trace_label(label: u64) {
    weftlink::set_trace_label(label);
}
