//! Naming the culprit.

use std::collections::{BTreeMap, BTreeSet};

use weftlink::PeerName;
use weftlink_engine::flight::{CallState, CommunicatorRecord, ErrorKind, Record};

/// By rank.
pub(super) type Records = BTreeMap<usize, Record>;

pub(super) fn list(ranks: impl IntoIterator<Item = usize>) -> String {
    PeerName::list(&Vec::from_iter(ranks.into_iter().map(PeerName::Rank)))
}

/// The first of these that explains anything: calls that differ, a death, a rank that others wait for.
pub(super) fn find(records: &Records, size: usize) -> String {
    let found = mismatch(records).or_else(|| death(records)).or_else(|| hold_up(records, size));
    found.map_or("culprit: none that these records show".to_owned(), |it| format!("culprit: {it}"))
}

fn mismatch(records: &Records) -> Option<String> {
    let mut callers = BTreeMap::<(u32, u64), BTreeMap<&str, Vec<usize>>>::new();
    for (&rank, record) in records {
        for CommunicatorRecord { id, calls, .. } in &record.communicators {
            for call in calls {
                callers
                    .entry((*id, call.number))
                    .or_default()
                    .entry(&call.call)
                    .or_default()
                    .push(rank);
            }
        }
    }
    let Some(((id, number), calls)) = callers.into_iter().find(|(_, calls)| calls.len() > 1) else {
        // The rank that made the other call may have written no record.
        let errors = records.values().filter_map(|record| record.error.as_ref());
        return errors
            .into_iter()
            .find(|it| it.kind == ErrorKind::Mismatch)
            .map(|it| it.text.clone());
    };
    let mut calls = Vec::from_iter(calls);
    calls.sort_by_key(|(_, ranks)| (ranks.len(), std::cmp::Reverse(ranks[0])));
    let mut sides = calls.into_iter().map(|(call, ranks)| format!("{} called {call}", list(ranks)));
    let (fewest, others) = (sides.next()?, Vec::from_iter(sides).join(", and "));
    Some(format!("{fewest}, but {others} (collective {number} of communicator {id})"))
}

fn death(records: &Records) -> Option<String> {
    let errors = records.values().filter_map(|record| record.error.as_ref());
    let lost = errors.filter(|error| error.kind == ErrorKind::PeerLost).flat_map(|it| &it.ranks);
    // One that has an error of its own only gave up.
    let has_no_error = |rank: &usize| records.get(rank).is_none_or(|record| record.error.is_none());
    let lost = BTreeSet::from_iter(lost.copied().filter(has_no_error));
    let has_finished = |rank| records.values().any(|record| record.finished.contains(rank));
    let how = if lost.iter().all(has_finished) {
        "finished too early"
    } else {
        "died, or became unreachable"
    };
    (!lost.is_empty()).then(|| format!("{} {how}", list(lost.iter().copied())))
}

/// For each rank that has a record, those that it waits for.
fn waits(records: &Records, size: usize) -> BTreeMap<usize, BTreeSet<usize>> {
    // The members of a communicator that have not called a collective, as far as is known.
    let mut absent = BTreeMap::<(u32, u64), BTreeSet<usize>>::new();
    let has_called = |rank: &usize, id: u32, number: u64| {
        let communicators =
            records.get(rank).iter().flat_map(|it| &it.communicators).find(|it| it.id == id);
        communicators.and_then(|it| it.calls.last()).is_some_and(|last| last.number >= number)
    };
    let mut waits = BTreeMap::new();
    for (&rank, record) in records {
        let mut awaited = BTreeSet::from_iter(record.requests.iter().filter_map(|it| it.rank));
        let blaming = record.error.iter().filter(|error| error.kind != ErrorKind::PeerLost);
        awaited.extend(blaming.flat_map(|error| &error.ranks));
        for CommunicatorRecord { id, ranks, calls } in &record.communicators {
            let Some(call) = calls.iter().find(|call| call.state == CallState::UnderWay) else {
                continue;
            };
            // One waiter is enough to show them, however large the job.
            if let std::collections::btree_map::Entry::Vacant(entry) =
                absent.entry((*id, call.number))
            {
                let members = ranks.iter().flat_map(|run| run.start..run.end.min(size)).take(size);
                awaited.extend(
                    &*entry
                        .insert(members.filter(|it| !has_called(it, *id, call.number)).collect()),
                );
            }
        }
        awaited.remove(&rank);
        waits.insert(rank, awaited);
    }
    waits
}

fn hold_up(records: &Records, size: usize) -> Option<String> {
    let waits = waits(records, size);
    let waits_for_nobody = |rank: &usize| waits.get(rank).is_none_or(BTreeSet::is_empty);
    let roots = BTreeSet::from_iter(waits.values().flatten().copied().filter(waits_for_nobody));
    if !roots.is_empty() {
        let how = match roots.iter().all(|rank| !records.contains_key(rank)) {
            true => "stopped, or busy outside Weftlink, while others wait",
            false => "waiting for no rank in particular, while others wait",
        };
        return Some(format!("{}: {how}", list(roots)));
    }
    // Whoever is waited for waits too, so any path ends in a circle.
    let mut path = vec![*waits.iter().find(|(_, awaited)| !awaited.is_empty())?.0];
    let mut places = BTreeMap::from([(path[0], 0)]);
    loop {
        let next = *waits[path.last()?].first()?;
        if let Some(start) = places.insert(next, path.len()) {
            return Some(format!(
                "{} wait for each other, in a deadlock",
                list(path.drain(start..))
            ));
        }
        path.push(next);
    }
}
