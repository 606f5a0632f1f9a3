//! Which device of one end talks to which of the other.

/// Pairs two lists of devices, by their places in the lists. Every device that reaches any is in a
/// pair. Those of one name come together, for where each rail is a network of its own, they are the
/// ones on the same network; the rest pair off in the order of their names.
///
/// Both ends get the same pairs in the same order if they agree on which list is the first.
pub(in crate::endpoint) fn pair(
    names: [&[&[u8]]; 2],
    reaches: impl Fn([usize; 2]) -> bool,
) -> Vec<[usize; 2]> {
    let sorted = names.map(|names| {
        let mut places = Vec::from_iter(0..names.len());
        places.sort_by_key(|&place| names[place]);
        places
    });
    let all =
        sorted[0].iter().flat_map(|&first| sorted[1].iter().map(move |&second| [first, second]));
    let possible = Vec::from_iter(all.filter(|&pair| reaches(pair)));
    let uses = |pairs: &[[usize; 2]], pair: [usize; 2]| {
        [0, 1].map(|end| pairs.iter().filter(|other| other[end] == pair[end]).count())
    };

    let mut pairs = Vec::new();
    let namesakes = possible.iter().filter(|pair| names[0][pair[0]] == names[1][pair[1]]);
    for &pair in namesakes.chain(&possible) {
        if uses(&pairs, pair) == [0, 0] {
            pairs.push(pair);
        }
    }
    // A device that is left over shares the other end's least used one.
    while let Some(&pair) = (possible.iter())
        .filter(|&&pair| uses(&pairs, pair).contains(&0))
        .min_by_key(|&&pair| uses(&pairs, pair).iter().sum::<usize>())
    {
        pairs.push(pair);
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Devices reach each other if their names start alike.
    fn paired(first: &str, second: &str) -> String {
        let names = [first, second].map(|list| Vec::from_iter(list.split(' ')));
        let bytes = names.each_ref().map(|list| Vec::from_iter(list.iter().map(|n| n.as_bytes())));
        let pairs = pair([&bytes[0], &bytes[1]], |[a, b]| bytes[0][a][0] == bytes[1][b][0]);
        Vec::from_iter(pairs.iter().map(|&[a, b]| format!("{}-{}", names[0][a], names[1][b])))
            .join(" ")
    }

    #[test]
    fn every_device_that_reaches_one_is_paired() {
        for (first, second, expected) in [
            ("a0", "a0", "a0-a0"),
            ("a1 a0", "a0 a1", "a0-a0 a1-a1"),
            ("a0 a1", "a3 a2", "a0-a2 a1-a3"),
            ("a0 a2", "a0 a1 a2", "a0-a0 a2-a2 a0-a1"),
            ("a0 a1 a2 a3", "a4 a5", "a0-a4 a1-a5 a2-a4 a3-a5"),
            ("a0 b0 c0", "b1 a1", "a0-a1 b0-b1"),
            ("a0", "b0", ""),
        ] {
            assert_eq!(paired(first, second), expected);
        }
    }
}
