//! An input as a script: a fabric's settings, and then steps of the peers, the fabric and the victim.

use std::time::Duration;

use weftlink_transport::fuzz::Input;
use weftlink_transport::{Event, LinkId};

use super::fabric::{Due, Settings};
use super::victim::Victim;
use crate::wire::kind;

/// A step starts with one of these, and the victim polls after it unless it has `IN_HASTE`.
pub(super) mod step {
    /// On the link that the next byte names.
    pub(crate) const SAY: u8 = 0;
    pub(crate) const GREET: u8 = 1;
    pub(crate) const NOTIFY: u8 = 2;
    pub(crate) const CUT: u8 = 3;

    pub(crate) const CALL: u8 = 4;
    pub(crate) const COMPLETE: u8 = 5;
    pub(crate) const BE_BUSY: u8 = 6;
    pub(crate) const WAIT: u8 = 7;

    pub(crate) const SEND: u8 = 8;
    pub(crate) const RECEIVE: u8 = 9;
    pub(crate) const ACCESS: u8 = 10;
    pub(crate) const WITHDRAW: u8 = 11;
    pub(crate) const ABORT: u8 = 12;
    pub(crate) const DIAL: u8 = 13;
    pub(crate) const CONNECT_OR_HANG_UP: u8 = 14;
    pub(crate) const AGREE: u8 = 15;
    pub(crate) const CALL_ROLL: u8 = 16;
    pub(crate) const FAIL: u8 = 17;
    pub(crate) const CLOSE: u8 = 18;

    pub(crate) const IN_HASTE: u8 = 0x80;
}

/// The script starts with the links to the first peer made, and perhaps those to the second.
pub(super) fn messages(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let settings = Settings::read(&mut input);
    let [selects_for_first, dials, has_second] = input.flags();
    let mut victim = Victim::new(settings, selects_for_first);
    (0..=has_second.into()).for_each(|peer| join(&mut victim, peer, dials));
    run(&mut victim, input.0);
    victim.finish()
}

/// The script starts with no links.
pub(super) fn greetings(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    let settings = Settings::read(&mut input);
    let [selects_for_first] = input.flags();
    let mut victim = Victim::new(settings, selects_for_first);
    run(&mut victim, input.0);
    victim.finish()
}

/// The steps that link a peer on every rail, if there are so many links before.
pub(super) fn joining(peer: u8, dials: bool, (links, rails): (u8, u8)) -> Vec<u8> {
    let calls = (0..rails).flat_map(|lane| [step::CALL, lane]);
    let mut script = if dials { vec![step::DIAL, peer] } else { calls.collect() };
    for link in links..links + rails {
        script.extend([step::GREET, link, peer, links, 0, 0, 0, 0, 0, 0].repeat(3));
        if rails > 1 {
            // A rail is used once its peer has been heard on it. A beat has no sequence number.
            script.extend([step::SAY, link, kind::BEAT, 0, 0, 0, 0, 0, 1, 0, 0, 0]);
        }
    }
    script
}

pub(super) fn join(victim: &mut Victim, peer: u8, dials: bool) {
    let state = victim.fabric.state();
    let counts = (state.links.len() as u8, state.settings.rails as u8);
    drop(state);
    run(victim, &joining(peer, dials, counts));
}

pub(super) fn run(victim: &mut Victim, script: &[u8]) {
    let input = &mut Input(script);
    while !input.0.is_empty() {
        let byte = input.byte();
        match (byte & !step::IN_HASTE) % (step::CLOSE + 1) {
            step::WAIT => {
                (0..=input.byte() % 16).for_each(|_| victim.settle(Duration::from_secs(1)))
            }
            step @ ..step::SEND => act_on_the_fabric(victim, step, input).unwrap_or_default(),
            _ if victim.is_closing => {}
            step::SEND => victim.send(input),
            step::RECEIVE => victim.receive(input),
            step::ACCESS => victim.access_a_window(input),
            step::WITHDRAW => victim.withdraw(input),
            step::ABORT => victim.abort(input),
            step::DIAL => victim.dial(input.choice([0, 1])),
            step::CONNECT_OR_HANG_UP => victim.connect_or_hang_up(),
            step::AGREE => victim.agree(input),
            step::CALL_ROLL => victim.call_roll(input),
            step::FAIL => victim.fail(input),
            step::CLOSE.. => victim.start_closing(),
        }
        if byte & step::IN_HASTE == 0 {
            victim.settle(Duration::ZERO);
        }
    }
}

fn act_on_the_fabric(victim: &Victim, step: u8, input: &mut Input<'_>) -> Option<()> {
    let mut state = victim.fabric.state();
    match step {
        step::CALL => {
            let lane = input.index(state.settings.rails)?;
            let link = state.add_link(lane)?;
            state.queue(link, Due::Other(Event::Accepted { link: LinkId(link as u32) }));
        }
        step::COMPLETE => state.complete(input),
        step::BE_BUSY => state.busy_posts = input.byte(),
        _ => match (step, input.index(state.links.len())?) {
            (step::SAY, link) => state.say(link, input),
            (step::GREET, link) => state.greet(link, input),
            (step::NOTIFY, link) => {
                let value = state.peers.number(input) as u32;
                state.queue(link, Due::Other(Event::Notified { link: LinkId(link as u32), value }));
            }
            (step, link) => {
                assert_eq!(step, step::CUT);
                state.close(link);
            }
        },
    }
    Some(())
}
