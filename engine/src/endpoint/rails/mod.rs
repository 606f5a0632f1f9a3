//! A peer that has several links, each through its own pair of devices.
//!
//! Its messages are numbered across all rails, so any message can take any rail. Matched traffic
//! keeps to the main one, and the fragments of long transfers are spread over all. The sender keeps
//! a copy of each message until it is acknowledged, and repeats it if its rail fails; the receiver
//! restores the order, and drops what it has seen before.

mod arrival;
mod failover;
mod pairing;
mod settings;
mod tallies;
mod unacknowledged;
mod watch;

use smallvec::SmallVec;
use weftlink_transport::{ErrorKind, LinkId, MAX_DEVICES, Post, SendOptions};

pub(super) use self::pairing::pair;
pub(crate) use self::settings::RailSettings;
use self::unacknowledged::Unacknowledged;
use super::counters::RailTally;
use super::lane::Lane;
use super::peer::Path;
use super::pump::Busy;
use super::reorder::Reorder;
use crate::wire::{Header, beat, kind};

/// No pairing of two ends' devices gives more.
pub(super) const MAX_RAILS: usize = 2 * MAX_DEVICES;

pub(super) struct Rails {
    /// Both ends number them alike.
    rails: Box<[Rail]>,
    /// The confirmed rail whose device this process prefers.
    main: Option<usize>,
    /// Whether the other end has shown that it knows the session.
    pub(super) is_established: bool,
    sent: Unacknowledged,
    received: Reorder,
    /// The weight of what has been delivered since the last acknowledgement.
    owed_weight: usize,
    /// Some link has a `doom`.
    pub(super) has_doomed: bool,
    /// Why the last link that failed did so.
    last_failure: String,
    watch: watch::Watch,
}

#[derive(Default)]
struct Rail {
    link: Option<RailLink>,
    /// How far it is ahead of the others in carrying its share of fragments, in nanoseconds.
    lead_ns: f64,
    /// A failure that has not been logged, for it may only be the first sign that the peer has left.
    news: Option<failover::News>,
    is_logged_down: bool,
    has_had_link: bool,
    redial: watch::Redial,
    tally: RailTally,
}

struct RailLink {
    path: Path,
    /// Whether the other end is known to use it. Until then nothing is sent on it, for on a fabric
    /// without order that could overtake the end of the handshake.
    is_confirmed: bool,
    /// The sequence number of a further greeting.
    greetings_sent: u32,
    was_heard: bool,
    silent_rounds: u32,
    /// The kind of `BEAT` that is due on it.
    owed_beat: Option<u64>,
    /// Why the pump must close it.
    doom: Option<String>,
    was_closed_by_peer: bool,
}

/// Which rail a message takes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Main,
    /// Whichever is furthest behind its share.
    Any,
}

impl RailLink {
    fn owe_beat(&mut self, beat: u64) {
        self.owed_beat = self.owed_beat.max(Some(beat));
    }
}

impl Rails {
    pub(super) fn new(count: usize, settings: &RailSettings) -> Box<Self> {
        Box::new(Self {
            rails: std::iter::repeat_with(Rail::default).take(count).collect(),
            main: None,
            is_established: false,
            sent: Unacknowledged::new(settings.failover),
            received: Reorder::default(),
            owed_weight: 0,
            has_doomed: false,
            last_failure: String::new(),
            watch: watch::Watch::default(),
        })
    }

    pub(super) fn count(&self) -> usize {
        self.rails.len()
    }

    pub(super) fn is_vacant(&self, rail: usize) -> bool {
        self.rails.get(rail).is_some_and(|rail| rail.link.is_none())
    }

    fn links(&self) -> impl Iterator<Item = (usize, &RailLink)> + Clone {
        let rails = self.rails.iter().enumerate();
        rails.filter_map(|(index, rail)| Some((index, rail.link.as_ref()?)))
    }

    fn confirmed(&self) -> impl Iterator<Item = (usize, &RailLink)> + Clone {
        self.links().filter(|(_, link)| link.is_confirmed)
    }

    pub(super) fn has_links(&self) -> bool {
        self.links().next().is_some()
    }

    /// The paths that can be used.
    pub(super) fn paths(&self) -> impl Iterator<Item = Path> + Clone {
        self.confirmed().map(|(_, link)| link.path)
    }

    pub(super) fn main_path(&self) -> Option<Path> {
        Some(self.rails[self.main?].link.as_ref()?.path)
    }

    pub(super) fn path_named(&self, name: u64) -> Option<Path> {
        self.links().map(|(_, link)| link.path).find(|path| path.name == name)
    }

    /// Lanes are in order of preference.
    fn choose_main(&mut self) {
        self.main = self.confirmed().min_by_key(|(_, link)| link.path.lane).map(|(rail, _)| rail);
    }

    /// Sends a message that has its sequence number, and keeps a copy.
    #[inline(never)]
    pub(super) fn post(
        &mut self,
        lanes: &mut [Lane],
        message: (&weftlink_transport::Header, &[u8]),
        options: SendOptions,
        route: Route,
    ) -> Post {
        let Some(main) = self.main.filter(|_| self.sent.has_room()) else { return Post::Busy };
        let (rail, post) = match route {
            Route::Main => (main, self.send_on(lanes, main, message, options)),
            Route::Any => self.stripe(lanes, message, options),
        };
        if post != Post::Busy {
            self.sent.push(rail, message);
            self.rails[rail].tally.sent.add(message.1.len());
        }
        post
    }

    /// Gives each rail fragments in proportion to its speed, but passes over one that is busy.
    fn stripe(
        &mut self,
        lanes: &mut [Lane],
        message: (&weftlink_transport::Header, &[u8]),
        options: SendOptions,
    ) -> (usize, Post) {
        let turn = |(rail, link): (usize, &RailLink)| {
            (self.rails[rail].lead_ns, rail, message.1.len() as f64 / link.path.bytes_per_ns)
        };
        let mut turns: SmallVec<[_; MAX_RAILS]> = self.confirmed().map(turn).collect();
        turns.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        for &(lead_ns, rail, time_ns) in &turns {
            let post = self.send_on(lanes, rail, message, options);
            if post != Post::Busy {
                for other in &mut self.rails {
                    other.lead_ns = (other.lead_ns - lead_ns).max(0.0);
                }
                self.rails[rail].lead_ns = time_ns;
                return (rail, post);
            }
        }
        (0, Post::Busy)
    }

    fn send_on(
        &mut self,
        lanes: &mut [Lane],
        rail: usize,
        (header, payload): (&weftlink_transport::Header, &[u8]),
        options: SendOptions,
    ) -> Post {
        let Some(link) = &mut self.rails[rail].link else { return Post::Busy };
        let lane = &mut lanes[link.path.lane];
        lane.warm();
        lane.transport.send(link.path.link, header, payload, options).unwrap_or_else(|cause| {
            // A link that closed may still have messages for us. Its end comes after them.
            if cause.kind() != ErrorKind::Closed {
                self.doom(rail, cause.to_string());
            }
            Post::Busy
        })
    }

    fn doom(&mut self, rail: usize, cause: String) {
        if let Some(link) = &mut self.rails[rail].link {
            link.doom.get_or_insert(cause);
            self.has_doomed = true;
        }
    }

    /// Sends the beats that are due. One that is busy holds nothing else up.
    pub(super) fn send_beats(&mut self, lanes: &mut [Lane]) -> Result<(), Busy> {
        let mut result = Ok(());
        for rail in 0..self.rails.len() {
            let Some(beat) = self.rails[rail].link.as_ref().and_then(|link| link.owed_beat) else {
                continue;
            };
            let header = Header::new(kind::BEAT, self.received.next().into(), beat).to_raw();
            let post = self.send_on(lanes, rail, (&header, &[]), SendOptions::default());
            match &mut self.rails[rail].link {
                Some(link) if post != Post::Busy => link.owed_beat = None,
                _ => result = Err(Busy),
            }
        }
        result
    }

    fn owe_beat_on_all(&mut self, beat: u64) {
        let links = self.rails.iter_mut().filter_map(|rail| rail.link.as_mut());
        links.filter(|link| link.is_confirmed).for_each(|link| link.owe_beat(beat));
    }

    /// Repeats what was sent on rails that have failed. Sets `happened` if anything went.
    pub(super) fn repeat(&mut self, lanes: &mut [Lane], happened: &mut bool) -> Result<(), Busy> {
        while let Some((index, header, payload)) = self.sent.next_to_repeat()? {
            let main = self.main.ok_or(Busy)?;
            if self.send_on(lanes, main, (&header, &payload), SendOptions::default()) == Post::Busy
            {
                return Err(Busy);
            }
            self.sent.move_to(index, main);
            self.rails[main].tally.retries += 1;
            *happened = true;
        }
        Ok(())
    }

    /// Gives a vacant rail its link. The end that did not select it confirms it to the other.
    pub(super) fn add_link(&mut self, rail: usize, path: Path, greetings_sent: u32) {
        self.rails[rail].has_had_link = true;
        self.rails[rail].tally.lane = Some(path.lane);
        self.rails[rail].link = Some(RailLink {
            path,
            is_confirmed: false,
            greetings_sent,
            was_heard: false,
            silent_rounds: 0,
            owed_beat: None,
            doom: None,
            was_closed_by_peer: false,
        });
    }

    /// Has the other end told that this end uses a link.
    pub(super) fn owe_confirmation(&mut self, rail: usize) {
        self.rails[rail].link.iter_mut().for_each(|link| link.owe_beat(beat::ALONE));
    }

    /// Whether all that has been sent would arrive if the links were closed now.
    pub(super) fn is_drained(&self, lanes: &mut [Lane]) -> bool {
        !self.sent.has_any_to_repeat()
            && self.links().all(|(rail, RailLink { path, .. })| {
                !self.sent.has_any_on(rail) || lanes[path.lane].transport.is_drained(path.link)
            })
    }

    /// The links that the other end may still be greeting on, with the next sequence number there.
    pub(super) fn unconfirmed(&self) -> impl Iterator<Item = (usize, LinkId, u32)> {
        let links = self.links().filter(|(_, link)| !link.is_confirmed);
        links.map(|(_, link)| (link.path.lane, link.path.link, link.greetings_sent))
    }

    /// Closes every link, and frees what was kept for them.
    pub(super) fn close(&mut self, lanes: &mut [Lane]) {
        for link in self.rails.iter_mut().filter_map(|rail| rail.link.take()) {
            lanes[link.path.lane].close_link(link.path.link);
        }
        (self.main, self.has_doomed) = (None, false);
        (self.sent, self.received) = (Unacknowledged::new(false), Reorder::default());
    }
}
