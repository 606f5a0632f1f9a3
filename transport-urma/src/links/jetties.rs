//! The life of jetties. One is *stopped*, which is possible anywhere. Once the device has flushed
//! it, it is *buried*, and only then is it sure to touch no memory.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use slab::Slab;
use weftlink_transport::{Error, ErrorKind, LinkId, Result};

use super::transfers::MAX_TRANSFERS;
use super::{Links, SEND_SLOTS};
use crate::flow::MAX_WINDOW;
use crate::urma::{Jetty, abi};

/// How long to wait for a flush that may never be reported. Deleting the jetty ends it anyway.
const SHORT_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// In RM, what all peers send to. It sends nothing, so no peer's death can make it fail.
    Door,
    /// In RM, what sends the frames of all links. It is replaced when one of them fails.
    Shared,
    Own(LinkId),
}

pub(super) struct Entry {
    pub(super) jetty: Jetty,
    pub(super) role: Role,
    pub(super) under_way: usize,
    /// When to give up waiting for its flush, if it has been stopped.
    deadline: Option<Instant>,
    is_flushed: bool,
}

#[derive(Default)]
pub(super) struct Jetties {
    pub(super) table: Slab<Entry>,
    by_id: FxHashMap<u32, usize>,
    door: Option<usize>,
    pub(super) shared: Option<usize>,
    pub(super) stopped: Vec<usize>,
}

impl Entry {
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.under_way < self.jetty.depth && self.deadline.is_none()
    }
}

impl Links {
    fn holder(&mut self, role: Role) -> &mut Option<usize> {
        match role {
            Role::Door => &mut self.jetties.door,
            Role::Shared => &mut self.jetties.shared,
            Role::Own(link) => &mut self.link(link).jetty,
        }
    }

    /// The jetty that has this role. It is made if there is none.
    pub(super) fn jetty_for(&mut self, role: Role) -> Result<usize> {
        if let Some(index) = *self.holder(role) {
            return Ok(index);
        }
        // Links leave room for the door, the shared jetty and the one that replaces it.
        let most = self.context().profile.max_jetties() - 3;
        if matches!(role, Role::Own(_)) && self.jetties.table.len() >= most {
            let cause = format_args!("the completion queue serves {most} jetties; disconnect some");
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        let depth = match role {
            Role::Door => 1,
            Role::Shared => SEND_SLOTS,
            Role::Own(_) => (MAX_WINDOW as usize + MAX_TRANSFERS).next_power_of_two(),
        };
        let jetty = Jetty::new(&self.device.receives.queue, depth)?;
        let (id, entry) =
            (jetty.id().id, Entry { jetty, role, under_way: 0, deadline: None, is_flushed: false });
        let index = self.jetties.table.insert(entry);
        self.jetties.by_id.insert(id, index);
        Ok(*self.holder(role).insert(index))
    }

    #[cold]
    pub(super) fn stop_jetty(&mut self, index: usize) {
        let (context, entry) = (self.device.context(), &mut self.jetties.table[index]);
        if entry.deadline.is_none() {
            let is_stopping = !entry.is_flushed && entry.jetty.stop().is_ok();
            let is_prompt = !is_stopping || self.is_broken;
            let patience = if is_prompt { SHORT_PATIENCE } else { context.profile.patience() };
            entry.deadline = Some(Instant::now() + patience);
            self.jetties.shared.take_if(|shared| *shared == index);
            self.jetties.stopped.push(index);
            self.watch.request_tick();
        }
    }

    /// The device has suspended or flushed a jetty.
    #[cold]
    pub(super) fn on_jetty_record(&mut self, record: &abi::Cr) {
        if let Some(&index) = self.jetties.by_id.get(&record.local_id) {
            self.jetties.table[index].is_flushed |= record.status == abi::CR_WR_FLUSH_ERR_DONE;
            if self.jetties.table[index].deadline.is_none() {
                self.read_device_events();
            }
            self.on_jetty_failed(index);
        }
    }

    #[cold]
    pub(super) fn on_jetty_failed(&mut self, index: usize) {
        match self.jetties.table[index] {
            Entry { deadline: Some(_), .. } => {}
            Entry { role: Role::Door, .. } => self.break_down("its receiving jetty has failed"),
            Entry { role: Role::Shared, .. } => self.stop_jetty(index),
            Entry { role: Role::Own(id), .. } => {
                let what = "is cut off, for the device has failed the link's jetty; see `dmesg`";
                let cause = self.link(id).error(ErrorKind::Closed, what);
                self.doom(id, cause);
            }
        }
    }

    /// Buries the stopped jetties that are flushed, or have had their time.
    #[cold]
    pub(super) fn bury_due(&mut self, now: Option<Instant>) {
        let is_due = |entry: &Entry| entry.is_flushed || entry.deadline <= now;
        while let Some(position) =
            self.jetties.stopped.iter().position(|&index| is_due(&self.jetties.table[index]))
        {
            let index = self.jetties.stopped.swap_remove(position);
            self.bury(index);
        }
    }

    /// Waits for the device, until the condition holds or no stopped jetty is left.
    pub(super) fn bury_until(&mut self, condition: impl Fn(&Self) -> bool) {
        let mut pause = Duration::from_micros(10);
        loop {
            self.harvest_all();
            self.reap_doomed();
            self.bury_due(Some(Instant::now()));
            if self.jetties.stopped.is_empty() || condition(self) {
                return;
            }
            std::thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_millis(1));
        }
    }

    pub(super) fn stop_all_jetties(&mut self) {
        let all: Vec<_> = self.jetties.table.iter().map(|(index, _)| index).collect();
        all.into_iter().for_each(|index| self.stop_jetty(index));
    }

    fn bury(&mut self, index: usize) {
        if self.jetties.table[index].is_flushed {
            for record in self.jetties.table[index].jetty.flush() {
                self.on_request_ended(record.user_ctx, abi::CR_WR_UNHANDLED);
            }
        } else {
            // Deleting it discards its completions, and with them their receive buffers.
            self.harvest_all();
        }
        // Without a flush, requests are left. Their ends take effect after the jetty has gone.
        let mut targets = Vec::new();
        for (name, link) in self.requests_on(index) {
            targets.push(self.link(link).target.clone());
            self.on_request_ended(name, abi::CR_WR_UNHANDLED);
        }
        let Entry { jetty, role, .. } = self.jetties.table.remove(index);
        self.jetties.by_id.remove(&jetty.id().id);
        self.holder(role).take_if(|holder| *holder == index);
        if let Role::Own(id) = role {
            self.tidy(id);
        }
        drop((jetty, targets));
        self.note_room();
    }

    /// It does not wait for the old one's flush, which a dead peer can hold up.
    #[cold]
    pub(super) fn replace_shared_jetty(&mut self) {
        let has_room = self.jetties.table.len() < self.context().profile.max_jetties();
        if has_room && !self.is_broken {
            match self.jetty_for(Role::Shared) {
                Ok(_) => self.note_room(),
                // Burying one may free what the device lacks.
                Err(_) if !self.jetties.stopped.is_empty() => {}
                Err(cause) => self.break_down(cause),
            }
        }
    }
}
