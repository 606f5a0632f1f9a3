//! Links between the ranks' ports, and all that goes wrong with them.
//!
//! It has an adapter's rules: a transfer needs no poll, and one that meets a revoked key ends its link.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use weftlink_transport::{Header, Local, Token};

use crate::schedule::{Fabric, Outage, Schedule, Trouble};
use crate::world::World;

/// How long the fabric tries before it gives a silent link up.
const RETRIES_NS: u64 = 1_000_000_000;

/// A rank and a rail.
pub(crate) type Port = (usize, usize);

pub(crate) enum Arrival {
    Accepted,
    Message(Header, Vec<u8>),
    Notified(u32),
    Completed(Token, bool),
    Closed,
}

pub(crate) struct Transfer {
    pub(crate) local: Local,
    pub(crate) region: u64,
    pub(crate) offset: usize,
    /// `None` for a read.
    pub(crate) write: Option<Option<u32>>,
    pub(crate) token: Token,
}

/// Each names the end of a link at which it happens.
pub(crate) enum Action {
    Arrive(usize, Arrival),
    Transfer(usize, Transfer),
    /// The other end has hung up, or the fabric has given up.
    Close(usize),
}

/// One end of a link. The other has the index that differs in the lowest bit.
#[derive(Default)]
pub(crate) struct End {
    pub(crate) port: Port,
    /// It has been told that the link has ended, or has disconnected.
    pub(crate) is_closed: bool,
    pub(crate) is_disconnected: bool,
    /// Nothing reaches it any more.
    is_deaf: bool,
    /// Its messages that the other end has not polled, and its messages and transfers on their way.
    pub(crate) unread: usize,
    pub(crate) travelling: usize,
    last_arrival_ns: u64,
}

pub(crate) struct Network {
    pub(crate) fabric: Fabric,
    pub(crate) ends: Vec<End>,
    pub(crate) inboxes: BTreeMap<Port, VecDeque<(usize, Arrival)>>,
    pub(crate) regions: BTreeMap<u64, (*mut u8, usize)>,
    pub(crate) regions_made: u64,
    pub(crate) dead: BTreeSet<usize>,
    packets: Vec<u32>,
    trouble: Trouble,
    outages: Vec<Outage>,
    pause: Option<(usize, u32, u64)>,
    /// Until when, and whether silently.
    down: BTreeMap<Port, (u64, bool)>,
}

impl Network {
    pub(crate) fn new(schedule: &Schedule) -> Self {
        Self {
            fabric: schedule.fabric,
            ends: Vec::new(),
            inboxes: BTreeMap::new(),
            regions: BTreeMap::new(),
            regions_made: 0,
            dead: BTreeSet::new(),
            packets: vec![0; schedule.ranks],
            trouble: schedule.trouble.clone(),
            outages: schedule.outages.clone(),
            pause: schedule.pause,
            down: BTreeMap::new(),
        }
    }

    pub(crate) fn has_events_for(&self, rank: usize) -> bool {
        self.inboxes.range((rank, 0)..(rank + 1, 0)).any(|(_, inbox)| !inbox.is_empty())
    }
}

impl World {
    /// When something that leaves now reaches this end. What is `last` overtakes nothing.
    fn arrival_time(&mut self, end: usize, is_last: bool) -> u64 {
        let Fabric { is_ordered, longest_delay_ns, .. } = self.network.fabric;
        let at_ns = self.now_ns + self.random.u64(1..longest_delay_ns);
        let latest = &mut self.network.ends[end].last_arrival_ns;
        *latest = at_ns.max(*latest);
        if is_ordered || is_last { *latest } else { at_ns }
    }

    pub(crate) fn connect(&mut self, from: Port, to: Port) -> usize {
        let end = self.network.ends.len();
        self.network.ends.extend([from, to].map(|port| End { port, ..End::default() }));
        let is_gone = |port: Port| {
            self.network.dead.contains(&port.0) || !self.network.inboxes.contains_key(&port)
        };
        let down = [from, to]
            .iter()
            .find_map(|port| self.network.down.get(port).filter(|it| it.0 > self.now_ns).copied());
        if is_gone(from) || is_gone(to) || down.is_some() {
            (self.network.ends[end + 1].is_closed, self.network.ends[end + 1].is_disconnected) =
                (true, true);
            self.sever(end, down.is_some_and(|(_, is_silent)| is_silent));
        } else {
            self.arrive(end + 1, Arrival::Accepted);
        }
        end
    }

    pub(crate) fn send(&mut self, end: usize, header: Header, payload: Vec<u8>) {
        let at_ns = self.arrival_time(end ^ 1, false);
        self.network.ends[end].unread += 1;
        self.network.ends[end].travelling += 1;
        self.plan(at_ns, Action::Arrive(end ^ 1, Arrival::Message(header, payload)));
        self.count_packet(self.network.ends[end].port.0);
    }

    pub(crate) fn start_transfer(&mut self, end: usize, transfer: Transfer) {
        let at_ns = self.arrival_time(end ^ 1, false);
        self.network.ends[end].travelling += 1;
        self.plan(at_ns, Action::Transfer(end, transfer));
        self.count_packet(self.network.ends[end].port.0);
    }

    pub(crate) fn disconnect(&mut self, end: usize) {
        let End { is_closed, is_disconnected, is_deaf, .. } = &mut self.network.ends[end];
        (*is_closed, *is_disconnected, *is_deaf) = (true, true, true);
        if !self.network.ends[end ^ 1].is_deaf {
            let at_ns = self.arrival_time(end ^ 1, true);
            self.plan(at_ns, Action::Close(end ^ 1));
        }
    }

    /// Loses all that is on a link, and tells both ends in time.
    fn sever(&mut self, link: usize, is_silent: bool) {
        for end in [link, link ^ 1] {
            self.network.ends[end].is_deaf = true;
            let at_ns = self.arrival_time(end, true) + if is_silent { RETRIES_NS } else { 0 };
            self.plan(at_ns, Action::Close(end));
        }
    }

    fn ends_where(&self, wanted: impl Fn(Port, Port) -> bool) -> Vec<usize> {
        let ends = &self.network.ends;
        (0..ends.len()).filter(|&end| wanted(ends[end].port, ends[end ^ 1].port)).collect()
    }

    fn count_packet(&mut self, rank: usize) {
        let sent = self.network.packets[rank];
        self.network.packets[rank] += 1;
        if let Some((.., nanoseconds)) =
            self.network.pause.take_if(|it| (it.0, it.1) == (rank, sent))
        {
            self.pause(rank, nanoseconds);
        }
        let is_due = |outage: &mut Outage| outage.rank == rank && outage.after_packets <= sent;
        for Outage { rail, is_silent, lasts_ns, .. } in
            Vec::from_iter(self.network.outages.extract_if(.., is_due))
        {
            self.network.down.insert((rank, rail), (self.now_ns + lasts_ns, is_silent));
            self.ends_where(|port, _| port == (rank, rail))
                .into_iter()
                .for_each(|it| self.sever(it, is_silent));
        }
        match &mut self.network.trouble {
            &mut Trouble::Cut([first, second], packets) if (first, packets) == (rank, sent) => {
                let ends = self.ends_where(|one, other| (one.0, other.0) == (first, second));
                ends.into_iter().for_each(|end| self.sever(end, false));
            }
            Trouble::Deaths(deaths) if deaths.first().is_some_and(|it| it.0 == rank) => {
                if deaths[0].1 == 0 {
                    deaths.remove(0);
                    self.kill(rank);
                } else {
                    deaths[0].1 -= 1;
                }
            }
            _ => {}
        }
    }

    /// Its program runs on, cut off from all others. What it had sent last may or may not arrive.
    fn kill(&mut self, rank: usize) {
        self.network.dead.insert(rank);
        for end in self.ends_where(|port, _| port.0 == rank) {
            if self.random.bool() && !self.network.ends[end].is_disconnected {
                self.sever(end, false);
            } else {
                self.arrive(end, Arrival::Closed);
                let was_disconnected = self.network.ends[end].is_disconnected;
                self.disconnect(end);
                self.network.ends[end].is_disconnected = was_disconnected;
            }
        }
    }

    fn arrive(&mut self, end: usize, arrival: Arrival) {
        let End { port, is_closed, .. } = self.network.ends[end];
        if !is_closed || matches!(arrival, Arrival::Completed(..)) {
            self.network.ends[end].is_closed |= matches!(arrival, Arrival::Closed);
            self.network.inboxes.entry(port).and_modify(|inbox| inbox.push_back((end, arrival)));
            self.wake(port.0);
        }
    }

    pub(crate) fn act(&mut self, action: Action) {
        match action {
            Action::Arrive(end, _) if self.network.ends[end].is_deaf => {}
            Action::Arrive(end, arrival) => {
                self.network.ends[end ^ 1].travelling -= 1;
                self.arrive(end, arrival);
            }
            Action::Close(end) => {
                self.network.ends[end].is_deaf = true;
                self.arrive(end, Arrival::Closed);
            }
            Action::Transfer(end, transfer) => self.transfer(end, transfer),
        }
    }

    fn transfer(&mut self, end: usize, transfer: Transfer) {
        let Transfer { local, region, offset, write, token } = transfer;
        let is_open = !self.network.ends[end].is_deaf && !self.network.ends[end ^ 1].is_deaf;
        let region =
            self.network.regions.get(&region).filter(|it| is_open && offset + local.len <= it.1);
        let Some(&(address, _)) = region else {
            if is_open {
                self.sever(end, false);
            }
            // Not before the link's end is known.
            let (ends, now_ns) = (&self.network.ends, self.now_ns);
            return match ends[end].is_closed {
                true => self.arrive(end, Arrival::Completed(token, false)),
                false => self.plan(
                    now_ns + RETRIES_NS / 50,
                    Action::Transfer(
                        end,
                        Transfer { local, region: u64::MAX, offset, write, token },
                    ),
                ),
            };
        };
        let remote = address.wrapping_add(offset);
        let (source, target) =
            if write.is_some() { (local.address, remote) } else { (remote, local.address) };
        // SAFETY: the region is registered, and the post has neither ended nor lost its link.
        unsafe { std::ptr::copy(source, target, local.len) };
        self.network.ends[end].travelling -= 1;
        write
            .flatten()
            .into_iter()
            .for_each(|value| self.arrive(end ^ 1, Arrival::Notified(value)));
        self.arrive(end, Arrival::Completed(token, true));
    }
}
