use super::*;

const NAMES: [&str; 3] = ["a", "b", "c"];

struct Asked {
    head: Head,
    names: Vec<&'static str>,
    is_waiting: bool,
}

/// What clients believe, from the answers alone.
#[derive(Default)]
struct Beliefs {
    asked: Vec<Asked>,
    /// A name, a token, whether it is shared, and its end.
    held: Vec<(&'static str, u64, bool, Time)>,
    last_token: u64,
}

impl Beliefs {
    fn hear(&mut self, now: Time, number: usize, outcome: Outcome) {
        self.asked[number].is_waiting = false;
        let Outcome::Granted(grant) = outcome else { return };
        let Asked { head, names, .. } = &self.asked[number];
        for (&name, &token) in names.iter().zip(&grant[1..]) {
            let is_shared = head.has(flag::SHARED);
            let clashes =
                |it: &&(_, _, bool, Time)| it.0 == name && it.3 > now && !(it.2 && is_shared);
            assert_eq!(self.held.iter().find(clashes), None, "at {now}");
            let is_passed = |other: &Asked| {
                other.is_waiting
                    && other.names.contains(&name)
                    && (head.has(flag::FAIR) || other.head.has(flag::FAIR))
            };
            assert!(!self.asked[..number].iter().any(is_passed), "at {now}");
            assert!(token > std::mem::replace(&mut self.last_token, token));
            self.held.push((name, token, is_shared, now + head.lease));
        }
    }

    fn hear_all(&mut self, now: Time, table: &mut Table<usize>) {
        // Those that gave up did so before anyone passed them.
        table.answers.sort_by_key(|(_, outcome)| *outcome != Outcome::Taken);
        table.answers.drain(..).for_each(|(number, outcome)| self.hear(now, number, outcome));
    }
}

#[test]
fn random_requests_never_clash_or_pass_a_fair_one_and_all_are_answered() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut table, mut beliefs) = (Table::new(0, 20), Beliefs::default());
        for now in 1..300 {
            let action = random.u8(..8);
            if action < 3 {
                let (flags, lease) = (random.u32(..4), random.u64(1..30));
                let patience = [0, 10, NEVER][random.usize(..3)];
                let head = Head { flags, lease, patience, ..Head::default() };
                let count = random.usize(1..3);
                let names = random.choose_multiple(NAMES, count);
                let items = Vec::from_iter(names.iter().map(|&name| (name, 0)));
                let number = beliefs.asked.len();
                beliefs.asked.push(Asked { head, names, is_waiting: true });
                match table.acquire(now, &head, &items) {
                    Ok(outcome) => table.answers.push((number, outcome)),
                    Err(places) => _ = table.wait(now, &head, places, number),
                }
            } else if let Some(index) = random.choice(0..beliefs.held.len()) {
                let (name, token, _, end) = beliefs.held[index];
                let done = if action < 7 {
                    beliefs.held.swap_remove(index);
                    table.release(now, &[(name, token)])
                } else {
                    beliefs.held[index].3 = if end > now { end.max(now + 9) } else { end };
                    table.renew(now, 9, &[(name, token)])
                };
                assert_eq!(done.is_ok(), end > now, "seed {seed}");
            }
            beliefs.hear_all(now, &mut table);
            table.on_alarm(now);
            beliefs.hear_all(now, &mut table);
        }
        while let Some(now) = Some(table.alarm()).filter(|&alarm| alarm != NEVER) {
            table.on_alarm(now);
            beliefs.hear_all(now, &mut table);
        }
        assert!(
            beliefs.last_token > 20 && beliefs.asked.iter().all(|it| !it.is_waiting),
            "seed {seed}"
        );
        table.sweep(NEVER - 1);
        assert_eq!((table.locks.len(), table.places.len(), table.counts.in_all), (0, 0, 0));
    }
}

#[test]
fn a_client_that_takes_too_many_is_refused_until_they_run_out_and_others_are_not() {
    let mut table = Table::<()>::new(0, 0);
    let mut take = |now, client, name: &str| {
        let head = Head { client, lease: 1000 * MILLISECOND, ..Head::default() };
        matches!(table.acquire(now, &head, &[(name, 0)]), Ok(Outcome::Granted(_)))
    };
    assert!((0..MOST_OF_CLIENT).all(|number| take(1, 1, &number.to_string())));
    assert_eq!(
        [take(2, 1, "x"), take(2, 2, "y"), take(2000 * MILLISECOND, 1, "x")],
        [false, true, true]
    );
}
