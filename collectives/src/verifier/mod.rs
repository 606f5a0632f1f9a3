//! Proves plans by running those of all ranks on symbols, with no buffering.
//!
//! A symbol says whose elements it is made of and in what order they were combined, so one run holds
//! for every input, type and operation. The verifier shows that:
//!
//! - each output holds exactly the right contributions, and nothing else of the caller's changes;
//! - all ranks of an allreduce combine in the same order, and an ordered algorithm in the one order;
//! - nothing is read before it is written, lies out of bounds, or is touched while a message uses it;
//! - every send meets its receive in the same round, so that nothing can deadlock;
//! - no rank leaves a barrier before it has heard, at first hand or not, from every other.

mod case;
mod machine;
#[cfg(test)]
mod reshard;
#[cfg(test)]
mod tests;
mod values;

pub(crate) use self::case::Case;
use self::machine::{Machine, combine};
use self::values::Forest;
use crate::Kind;
use crate::plan::{Algorithm, Cut, Layout, Shape};

pub(crate) fn verify(algorithm: &dyn Algorithm, case: &Case) -> Result<(), String> {
    let (ranks, cut) = (case.ranks(), Cut::new(algorithm, &case.hosts, case.element, case.segment));
    let sides: Vec<_> = (0..ranks).map(|rank| case.sides(rank)).collect();
    let blocks: Vec<_> = (0..ranks).map(|rank| case.varying(rank, &sides[rank])).collect();
    let shape = |rank: usize| {
        let longest = sides[rank].iter().flatten().map(|block| block.len()).max().unwrap_or(0);
        Shape {
            root: case.root,
            in_place: case.is_in_place(rank, &sides[rank]),
            layout: blocks[rank].as_ref().map_or(Layout::Even, Layout::Varying),
            ..Shape::first(&case.hosts, rank, longest * case.element, cut)
        }
    };
    let mut shapes: Vec<_> = (0..ranks).map(shape).collect();
    let scratch: Vec<_> = shapes.iter().map(|shape| algorithm.scratch_bytes(shape)).collect();
    let mut machines: Vec<_> =
        (0..ranks).map(|rank| case.machine(rank, &sides[rank], scratch[rank])).collect();
    let mut forest = Forest::new(ranks);
    // Whom each rank has heard from, as bits. Only a barrier needs it.
    let words = if case.kind == Kind::Barrier { ranks.div_ceil(64) } else { 0 };
    let itself =
        |rank: usize| (0..words).map(move |word| u64::from(word == rank / 64) << (rank % 64));
    let mut heard: Vec<Vec<_>> = (0..ranks).map(|rank| itself(rank).collect()).collect();

    let mut steps = Vec::new();
    while !shapes.is_empty() {
        let rounds: Vec<_> = shapes.iter().map(|shape| algorithm.rounds(shape)).collect();
        for round in 0..rounds.iter().copied().max().unwrap_or(0) {
            for (shape, _) in shapes.iter().zip(&rounds).filter(|(_, rounds)| round < **rounds) {
                algorithm.round(shape, round, &mut steps);
                for step in steps.drain(..) {
                    let place =
                        |fault| format!("rank {}, round {round}, {step:?}: {fault}", shape.rank);
                    machines[shape.rank].take(step, &mut forest).map_err(place)?;
                }
            }
            deliver(&mut machines, &mut forest, &mut heard)
                .map_err(|it| format!("round {round}: {it}"))?;
        }
        shapes.retain_mut(|shape| shape.next_slice(cut.slice));
    }

    let is_ordered = algorithm.is_ordered() || ranks <= 2;
    for (rank, machine) in machines.iter().enumerate() {
        let before = case.machine(rank, &sides[rank], 0).memory;
        (case.check((rank, &sides[rank]), (machine, before), is_ordered, &mut forest))
            .map_err(|fault| format!("on rank {rank}, {fault}"))?;
        let output = |rank: usize| &machines[rank].memory[machines[rank].buffers[1].clone()];
        if case.kind == Kind::Allreduce && output(rank) != output(0) {
            return Err(format!("ranks 0 and {rank} combine in different orders"));
        }
        let count: u32 = heard[rank].iter().map(|word| word.count_ones()).sum();
        if words > 0 && count as usize != ranks {
            return Err(format!("rank {rank} leaves the barrier having heard from {count}"));
        }
    }
    Ok(())
}

/// Ends a round: each receive takes the first send to it that is left at its source.
fn deliver(
    machines: &mut [Machine],
    forest: &mut Forest,
    heard: &mut [Vec<u64>],
) -> Result<(), String> {
    let heard_before = if heard[0].is_empty() { Vec::new() } else { heard.to_vec() };
    for to in 0..machines.len() {
        for index in 0..machines[to].messages.len() {
            let receive = &machines[to].messages[index];
            let Some(into) = receive.written.clone() else { continue };
            let (from, with) = (receive.peer, receive.reduces.then(|| receive.read.clone()));
            let sends = machines.get_mut(from).filter(|_| from != to).map(|it| &mut it.messages);
            let mut sends = sends.into_iter().flatten().filter(|send| send.written.is_none());
            let send = (sends.find(|send| send.peer == to && !send.is_matched))
                .ok_or_else(|| format!("deadlock, for rank {from} does not send to rank {to}"))?;
            send.is_matched = true;
            let data = send.read.clone();
            if data.len() != into.len() {
                return Err(format!("rank {from} sends rank {to} another length than it expects"));
            }
            let mut values = machines[from].read(data)?;
            if let Some(with) = with {
                let own = machines[to].read(with)?;
                let (left, right) = if from < to { (&values, &own) } else { (&own, &values) };
                values = combine(forest, left, right)?;
            }
            machines[to].write(into, &values);
            let news = heard_before.get(from).into_iter().flatten();
            heard[to].iter_mut().zip(news).for_each(|(own, theirs)| *own |= theirs);
        }
    }
    for (from, machine) in machines.iter_mut().enumerate() {
        if let Some(send) =
            machine.messages.drain(..).find(|it| it.written.is_none() && !it.is_matched)
        {
            return Err(format!(
                "deadlock, for rank {} does not receive from rank {from}",
                send.peer
            ));
        }
    }
    Ok(())
}
