//! Transfers of KV-cache pages: agents, their peers and their events.

mod pools;
mod transfers;

use std::collections::HashMap;
use std::ffi::{c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use weftlink::Reach;
use weftlink::kv::{Agent, Direction, Event, Peer, Ticket};

pub use self::pools::*;
pub use self::transfers::*;
use crate::arguments::{bad, free, give, give_text, required, sized};
use crate::job::builder_with;
use crate::result::{Failed, boundary};
use crate::{WEFTLINK_OK, weftlink_options, weftlink_result};

/// One process's end of any number of KV-cache transfers, which belongs to no job. A thread of its own
/// accepts peers and moves pages.
pub struct weftlink_kv_agent {
    agent: Agent,
    peers: Mutex<HashMap<weftlink_kv_peer, Peer>>,
}

/// One of an agent's connections. It is not 0, and never names another.
pub type weftlink_kv_peer = u64;

/// The length of a weftlink_kv_ticket.
pub const WEFTLINK_KV_TICKET_BYTES: usize = 64;
/// The room for a pool's name, with its final zero.
pub const WEFTLINK_KV_NAME_BYTES: usize = 128;

/// What other agents connect with, as often as they like. They need the same secret too.
#[repr(C)]
pub struct weftlink_kv_ticket {
    /// Opaque, and with a version.
    pub bytes: [u8; WEFTLINK_KV_TICKET_BYTES],
}

/// What an agent's peer has done. Later releases may add kinds.
pub type weftlink_kv_event_kind = c_int;

/// Nothing, within the time.
pub const WEFTLINK_KV_NO_EVENT: weftlink_kv_event_kind = 0;
/// It has connected with the agent's ticket.
pub const WEFTLINK_KV_CONNECTED: weftlink_kv_event_kind = 1;
/// Its transfer has ended, and touches its pages here no more.
pub const WEFTLINK_KV_NOTIFIED: weftlink_kv_event_kind = 2;
/// Its connection has ended, whoever made it, and so have all its transfers.
pub const WEFTLINK_KV_DISCONNECTED: weftlink_kv_event_kind = 3;

/// Which way a transfer goes, as the end that started it sees it.
pub type weftlink_kv_direction = c_int;

/// From that end.
pub const WEFTLINK_KV_PUSH: weftlink_kv_direction = 0;
/// To that end.
pub const WEFTLINK_KV_PULL: weftlink_kv_direction = 1;

/// Something that an agent's peer has done.
#[repr(C)]
pub struct weftlink_kv_event {
    /// Set this to `sizeof(weftlink_kv_event)`.
    pub size: usize,
    /// What it has done.
    pub kind: weftlink_kv_event_kind,
    /// How its transfer has ended, or why its connection has. Unless this is WEFTLINK_OK,
    /// weftlink_last_error() has the message.
    pub result: weftlink_result,
    /// The peer.
    pub peer: weftlink_kv_peer,
    /// For a transfer: the tag that the peer gave it.
    pub tag: u64,
    /// For a transfer: whether the peer pushed or pulled.
    pub direction: weftlink_kv_direction,
    /// For a transfer: the name of the pool here.
    pub pool: [c_char; WEFTLINK_KV_NAME_BYTES],
}

impl weftlink_kv_agent {
    /// # Safety
    /// `agent` is null, or has been made and not freed.
    unsafe fn at<'a>(agent: *const Self) -> Result<&'a Self, Failed> {
        // SAFETY: the caller's promise.
        Ok(unsafe { required("the agent", agent.cast_mut())?.as_ref() })
    }

    fn peers(&self) -> MutexGuard<'_, HashMap<weftlink_kv_peer, Peer>> {
        self.peers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep(&self, peer: &Peer) -> weftlink_kv_peer {
        self.peers().insert(peer.id(), peer.clone());
        peer.id()
    }

    fn peer(&self, id: weftlink_kv_peer) -> Result<Peer, Failed> {
        let peer = self.peers().get(&id).cloned();
        peer.ok_or_else(|| bad(format_args!("the agent has no peer {id}; connect with it again")))
    }

    fn describe(&self, event: Event, into: &mut weftlink_kv_event) {
        let result = match event {
            Event::Connected(peer) => {
                (into.kind, into.peer) = (WEFTLINK_KV_CONNECTED, self.keep(&peer));
                Ok(())
            }
            Event::Notified(it) => {
                let is_push = it.direction == Direction::Push;
                into.kind = WEFTLINK_KV_NOTIFIED;
                into.direction = if is_push { WEFTLINK_KV_PUSH } else { WEFTLINK_KV_PULL };
                (into.peer, into.tag) = (self.keep(&it.peer), it.tag);
                let name = it.pool.bytes().take(WEFTLINK_KV_NAME_BYTES - 1);
                into.pool.iter_mut().zip(name).for_each(|(place, byte)| *place = byte as c_char);
                it.result
            }
            Event::Disconnected { peer, cause, .. } => {
                (into.kind, into.peer) = (WEFTLINK_KV_DISCONNECTED, peer.id());
                self.peers().remove(&peer.id());
                Err(cause)
            }
            _ => Ok(()),
        };
        into.result = boundary(|| Ok(result?));
    }
}

/// Starts an agent. Its peers need its secret: WEFTLINK_SECRET, or else the user's key file. Of the
/// options, which may be NULL, only `settings` and `this_host_only` count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_agent_create(
    options: *const weftlink_options,
    agent: *mut *mut weftlink_kv_agent,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("agent", agent), null_mut(), || {
            let (mut settings, mut reach) = (null(), Reach::AnyHost);
            if !options.is_null() {
                let options = sized("options", options)?.as_ref();
                settings = options.settings;
                reach = if options.this_host_only != 0 { Reach::ThisHost } else { reach };
            }
            let agent = builder_with(settings)?.kv_agent(reach)?;
            Ok(Box::into_raw(Box::new(weftlink_kv_agent { agent, peers: Mutex::default() })))
        })
    })
}

/// Disconnects every peer, and frees an agent that no other thread is using. Its pools and its
/// transfers still have to be freed. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_agent_free(agent: *mut weftlink_kv_agent) -> weftlink_result {
    // SAFETY: it came from `weftlink_kv_agent_create`, and is not used again.
    boundary(|| unsafe { free(agent) })
}

/// Gives the agent's ticket.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_agent_ticket(
    agent: *const weftlink_kv_agent,
    ticket: *mut weftlink_kv_ticket,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(
            ("ticket", ticket),
            weftlink_kv_ticket { bytes: [0; WEFTLINK_KV_TICKET_BYTES] },
            || {
                Ok(weftlink_kv_ticket {
                    bytes: weftlink_kv_agent::at(agent)?.agent.ticket().to_bytes(),
                })
            },
        )
    })
}

/// Connects to the agent that has this ticket. Either end can then push and pull.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_connect(
    agent: *const weftlink_kv_agent,
    ticket: *const weftlink_kv_ticket,
    peer: *mut weftlink_kv_peer,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("peer", peer), 0, || {
            let (agent, ticket) =
                (weftlink_kv_agent::at(agent)?, required("ticket", ticket.cast_mut())?);
            let ticket = Ticket::from_bytes(&ticket.as_ref().bytes)?;
            Ok(agent.keep(&agent.agent.connect(&ticket)?))
        })
    })
}

/// Ends a connection, and fails the transfers that either end has started. It returns when none of
/// them touches any page here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_disconnect(
    agent: *const weftlink_kv_agent,
    peer: weftlink_kv_peer,
) -> weftlink_result {
    boundary(|| {
        // SAFETY: the caller's pointers are valid during the call.
        unsafe { weftlink_kv_agent::at(agent) }?.peer(peer)?.disconnect();
        Ok(())
    })
}

/// Writes the name of the backend that carries a peer's pages into `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_backend(
    agent: *const weftlink_kv_agent,
    peer: weftlink_kv_peer,
    name: *mut c_char,
    size: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give_text(weftlink_kv_agent::at(agent)?.peer(peer)?.backend(), name, size)
    })
}

/// Takes the oldest unread event, and waits up to `timeout_ms` for one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_kv_next_event(
    agent: *const weftlink_kv_agent,
    timeout_ms: u64,
    event: *mut weftlink_kv_event,
) -> weftlink_result {
    boundary(|| {
        // SAFETY: the caller's pointers are valid during the call.
        let (agent, event) =
            unsafe { (weftlink_kv_agent::at(agent)?, sized("event", event)?.as_mut()) };
        let (size, kind, result) = (event.size, WEFTLINK_KV_NO_EVENT, WEFTLINK_OK);
        *event = weftlink_kv_event {
            size,
            kind,
            result,
            peer: 0,
            tag: 0,
            direction: WEFTLINK_KV_PUSH,
            pool: [0; WEFTLINK_KV_NAME_BYTES],
        };
        if let Some(found) = agent.agent.next_event(Duration::from_millis(timeout_ms))? {
            agent.describe(found, event);
        }
        Ok(())
    })
}
