//! What comes on a rail: each message is delivered once and in its order, and acknowledged.

use super::Rails;
use super::unacknowledged::{ACKNOWLEDGE_EVERY, weight};
use crate::endpoint::{Core, Fault, PeerId};
use crate::wire::{Header, beat, kind};

impl Core {
    /// The rails of a peer that has some.
    pub(in crate::endpoint) fn rails(&mut self, peer: PeerId) -> &mut Rails {
        self.peers[peer].rails.as_mut().expect("only a peer with rails has a link on one")
    }

    /// Notes a sign of life on a rail.
    pub(in crate::endpoint) fn hear_on(&mut self, from: PeerId, rail: usize) {
        let Some(link) = &mut self.rails(from).rails[rail].link else { return };
        link.was_heard = true;
        if !link.is_confirmed {
            self.confirm_rail(from, rail);
        }
    }

    #[inline(never)]
    pub(in crate::endpoint) fn on_rail_message(
        &mut self,
        (from, rail): (PeerId, usize),
        header: Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        if header.kind == kind::FAREWELL {
            self.peers[from].has_left = true;
            self.rails(from).doom(rail, "it has finished".to_owned());
            self.activate(from);
            return Ok(());
        }
        self.hear_on(from, rail);
        if header.kind == kind::BEAT {
            return self.on_beat(from, &header);
        }

        let says_where_it_belongs = match header.kind {
            kind::DATA => true,
            kind::PUT => header.context == 1,
            kind::MORE => self.peers[from].arriving.is_some_and(|(op, _)| op == header.tag),
            _ => false,
        };
        let rails = self.rails(from);
        rails.tally(rail).received.add(payload.len());
        if rails.received.admit(&header) {
            rails.owed_weight += weight(payload.len());
            self.on_message(from, header, payload)?;
            self.deliver_early_messages(from)?;
        } else if rails.received.has_seen(&header) {
            rails.owed_weight += weight(payload.len());
        } else if says_where_it_belongs {
            // It need not wait. A message that does nothing keeps its place and its length.
            let nothing = Header::new(kind::CREDIT, 0, payload.len() as u64);
            rails.received.keep(Header { sequence: header.sequence, ..nothing }, &[], false)?;
            self.on_message(from, header, payload)?;
        } else {
            rails.received.keep(header, payload, false)?;
        }

        let rails = self.rails(from);
        if rails.owed_weight >= ACKNOWLEDGE_EVERY {
            rails.owed_weight = 0;
            rails.rails[rail].link.iter_mut().for_each(|link| link.owe_beat(beat::ALONE));
            self.activate(from);
        }
        Ok(())
    }

    fn deliver_early_messages(&mut self, from: PeerId) -> Result<(), Fault> {
        while let rails = self.rails(from)
            && !rails.received.is_empty()
            && let Some((header, payload)) = rails.received.pop()
        {
            let len =
                if header.kind == kind::CREDIT { header.stamp as usize } else { payload.len() };
            rails.owed_weight += weight(len).min(ACKNOWLEDGE_EVERY);
            self.on_message(from, header, &payload)?;
        }
        Ok(())
    }

    fn on_beat(&mut self, from: PeerId, header: &Header) -> Result<(), Fault> {
        let rails = self.rails(from);
        rails.sent.acknowledge(header.tag as u32)?;
        rails.watch.saw_round |= header.stamp != beat::ALONE;
        if header.stamp == beat::QUESTION {
            rails.owe_beat_on_all(beat::ANSWER);
            self.activate(from);
        }
        Ok(())
    }
}
