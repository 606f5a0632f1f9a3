//! Weftlink's trace events, and the sinks that take them to LTTng and NVTX.
//!
//! Test [`is_on`] where the event happens, and build the event out of line:
//!
//! ```
//! use weftlink_tracing::{Origin, events};
//!
//! #[cold]
//! fn trace_wait(origin: &Origin, request: u64) {
//!     events::QueueInsert { origin, peer: 1, request }.record();
//! }
//!
//! weftlink_tracing::start(None);
//! if weftlink_tracing::is_on() {
//!     trace_wait(&Origin::default(), 7);
//! }
//! ```
//!
//! With neither feature, `is_on` is the constant `false`, and all this compiles to nothing.

pub mod events;
#[cfg(feature = "lttng")]
mod lttng;
#[cfg(feature = "nvtx")]
mod nvtx;
mod schema;

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use self::schema::Value;
pub use self::schema::{
    Description, FORMAT_PREFIX, FORMAT_VERSION, Field, Origin, PROVIDER, Range, SESSION_VARIABLE,
    Shape, Type,
};

/// What [`is_on`] reads, in one cache line.
#[repr(C, align(64))]
struct Gate {
    /// Whether any sink wanted any event at the last [`refresh`].
    wanted: AtomicU32,
    #[cfg(feature = "lttng")]
    sentinel: lttng::Sentinel,
}

static GATE: Gate = Gate {
    wanted: AtomicU32::new(0),
    #[cfg(feature = "lttng")]
    sentinel: lttng::Sentinel::new(),
};

thread_local!(static LABEL: Cell<u64> = const { Cell::new(0) });

/// Connects to the sinks, unless that has been done. LTTng is loaded if `lttng` says so, or if it is
/// `None` and there is a session daemon.
#[cfg_attr(not(feature = "lttng"), expect(unused_variables))]
pub fn start(lttng: Option<bool>) {
    #[cfg(feature = "lttng")]
    lttng::start(lttng);
    #[cfg(feature = "nvtx")]
    nvtx::start();
    refresh();
}

/// Loads LTTng if a session daemon has started meanwhile. Until then it costs a few system calls.
#[inline]
pub fn look_for_daemon() {
    #[cfg(feature = "lttng")]
    lttng::look_for_daemon();
}

/// Whether any event may be wanted. A session that records `weftlink:*` turns it on at once, and one
/// that records only some events may have to wait for the next [`refresh`].
#[inline(always)]
pub fn is_on() -> bool {
    #[cfg(feature = "lttng")]
    return GATE.wanted.load(Relaxed) | GATE.sentinel.state() != 0;
    #[cfg(not(feature = "lttng"))]
    return cfg!(feature = "nvtx") && GATE.wanted.load(Relaxed) != 0;
}

/// Asks the sinks again what they want. It makes no system call.
#[inline]
pub fn refresh() {
    let wanted = false;
    #[cfg(feature = "lttng")]
    let wanted = wanted | lttng::wants_any();
    #[cfg(feature = "nvtx")]
    let wanted = wanted | nvtx::is_attached();
    if GATE.wanted.load(Relaxed) != u32::from(wanted) {
        GATE.wanted.store(wanted.into(), Relaxed);
    }
}

/// Sets the field `caller` in the trace events of the requests and collectives that this thread
/// starts from now on, so that they can be matched with the program's own. It is 0 at first.
#[inline]
pub fn set_trace_label(label: u64) {
    LABEL.set(label);
}

/// What this thread last gave to [`set_trace_label`].
pub fn trace_label() -> u64 {
    LABEL.get()
}

#[cfg_attr(not(any(feature = "lttng", feature = "nvtx")), expect(unused_variables))]
fn record(event: usize, origin: &Origin, values: &[Value<'_>]) {
    #[cfg(feature = "lttng")]
    lttng::record(event, origin, values);
    #[cfg(feature = "nvtx")]
    nvtx::record(&events::EVENTS[event], origin, values);
}
