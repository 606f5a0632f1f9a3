//! The settings behind the choice of algorithms.

use std::ops::RangeInclusive;

use weftlink_engine::{Result, TuningFile};
use weftlink_transport::settings::{SettingError, Settings, parse_bytes, parse_switch};

use crate::call::{hash, letters};
use crate::{Kind, algorithms};

const ALGORITHMS: &str = "WEFTLINK_ALGORITHMS";
const REPRODUCIBLE: &str = "WEFTLINK_REPRODUCIBLE";

/// What a communicator's choice of algorithms must obey. All its ranks have the same.
///
/// The default has no rules. Give one to [`Communicator::tuned`](crate::Communicator::tuned).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    is_reproducible: bool,
    rules: Vec<Rule>,
    /// Those of a tuning file. They come after the user's, and hold only for what was measured.
    measured: Vec<Rule>,
    measured_ranks: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    kind: Kind,
    /// Its place among the kind's.
    algorithm: usize,
    sizes: RangeInclusive<usize>,
}

impl Tuning {
    /// Reads `WEFTLINK_ALGORITHMS`, `WEFTLINK_REPRODUCIBLE` and `WEFTLINK_TUNING_FILE`.
    ///
    /// # Errors
    /// If one is malformed.
    #[doc(hidden)]
    pub fn from_settings(settings: &Settings) -> Result<Self> {
        let is_reproducible =
            settings.parse(REPRODUCIBLE, "on or off", parse_switch)?.unwrap_or(false);
        let rules = settings.text(ALGORITHMS)?.unwrap_or_default();
        let mut tuning = Self::default().reproducible(is_reproducible).algorithms(rules)?;
        if let Some(file) = TuningFile::named_by(settings)?.filter(|it| !it.algorithms.is_empty()) {
            let refuse =
                |rule, due| TuningFile::refusal(settings, format!("{rule:?} must be {due}"));
            let read = |rule: String| Rule::read(&rule).map_err(|due| refuse(rule, due));
            tuning.measured = file.algorithms.into_iter().map(read).collect::<Result<_, _>>()?;
            tuning.measured_ranks = file.ranks;
        }
        Ok(tuning)
    }

    /// Whether a floating-point reduction gives the same bits on every rank, run, backend,
    /// placement and message size, for a given number of ranks.
    #[must_use]
    pub fn reproducible(self, is_reproducible: bool) -> Self {
        Self { is_reproducible, ..self }
    }

    /// Whether it is in [`reproducible`](Self::reproducible) mode.
    pub fn is_reproducible(&self) -> bool {
        self.is_reproducible
    }

    /// Overrides the choice, by rules such as `allreduce:ring:64k-1M, broadcast:binomial`.
    ///
    /// A size is the bytes of a rank's longer buffer. A range includes both its ends, and either
    /// may be left out. The first rule that covers a call, and whose algorithm can serve it, wins.
    ///
    /// # Errors
    /// [`Setting`](weftlink_engine::Error::Setting) if a rule is malformed, or names what does not
    /// exist. The message lists what does.
    pub fn algorithms(self, rules: &str) -> Result<Self> {
        let rules = rules.split([',', ';', '\n']).map(str::trim).filter(|rule| !rule.is_empty());
        let read = |rule| Rule::read(rule).map_err(|it| SettingError::new(ALGORITHMS, rule, it));
        Ok(Self { rules: rules.map(read).collect::<Result<_, _>>()?, ..self })
    }

    /// The algorithms that rules ask for at this size, by their places among the kind's.
    pub(crate) fn asked_for(&self, kind: Kind, size: usize) -> impl Iterator<Item = usize> {
        covering(&self.rules, kind, size)
    }

    /// The same for what has been measured to be the fastest on heap memory.
    pub(crate) fn measured_for(
        &self,
        kind: Kind,
        size: usize,
        ranks: usize,
    ) -> impl Iterator<Item = usize> {
        covering(if ranks == self.measured_ranks { &self.measured } else { &[] }, kind, size)
    }

    /// What ranks compare.
    #[doc(hidden)]
    pub fn digest(&self) -> u64 {
        let words = |rule: &Rule| {
            [rule.kind as usize, rule.algorithm, *rule.sizes.start(), *rule.sizes.end()]
        };
        let rules = self.rules.iter().chain(&self.measured).flat_map(words);
        hash(rules.chain([self.is_reproducible.into(), self.rules.len(), self.measured_ranks]))
    }
}

fn covering(rules: &[Rule], kind: Kind, size: usize) -> impl Iterator<Item = usize> {
    let covers = move |rule: &&Rule| rule.kind == kind && rule.sizes.contains(&size);
    rules.iter().filter(covers).map(|rule| rule.algorithm)
}

impl Rule {
    /// The error says what the rule must be.
    fn read(text: &str) -> Result<Self, String> {
        const FORM: &str = "COLLECTIVE:ALGORITHM or COLLECTIVE:ALGORITHM:FROM-TO";
        let (kind, name, sizes) = match text.split([':', '=']).collect::<Vec<_>>()[..] {
            [kind, name] => (kind, name, "-"),
            [kind, name, sizes] => (kind, name, sizes),
            _ => return Err(format!("{FORM}, such as allreduce:ring:64k-1M")),
        };
        let kind = Kind::named(kind).ok_or_else(|| {
            let names: Vec<_> = Kind::ALL.iter().map(|kind| kind.name()).collect();
            format!("{FORM}, where the collective is one of {}", names.join(", "))
        })?;
        let names: Vec<_> = kind.algorithms().collect();
        let algorithm = (names.iter().position(|known| letters(known) == letters(name)))
            .ok_or_else(|| format!("a rule with an algorithm of {kind}: {}", names.join(", ")))?;

        let end =
            |text: &str, open| if text.trim().is_empty() { Some(open) } else { parse_bytes(text) };
        let (from, to) = sizes.split_once("..").or(sizes.split_once('-')).unwrap_or((sizes, sizes));
        let sizes = end(from, 0).zip(end(to, usize::MAX)).map(|(from, to)| from..=to);
        let sizes = (sizes.filter(|sizes| !sizes.is_empty()))
            .ok_or("a rule whose sizes go upwards, such as 64k-1M, 64k- or -1M")?;
        if kind.has_private_counts() && sizes != (0..=usize::MAX) {
            return Err(format!("a rule without sizes, for no rank knows all those of {kind}"));
        }
        Ok(Self { kind, algorithm, sizes })
    }
}

impl Kind {
    /// The names of its algorithms.
    pub fn algorithms(self) -> impl Iterator<Item = &'static str> {
        algorithms::of(self).iter().map(|named| named.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(rules: &str) -> Result<Tuning, String> {
        Tuning::default().algorithms(rules).map_err(|error| error.to_string())
    }

    #[test]
    fn rules_are_read_as_people_type_them() {
        let clean = read("allreduce:halving-doubling:65536-1048576,broadcast:binomial").unwrap();
        for text in [
            " AllReduce : Halving_Doubling : 64k - 1M ;\r\n BCAST=binomial, ",
            "all-reduce:halving doubling:64KiB..1MiB,broadcast:binomial:-",
        ] {
            assert_eq!(read(text).unwrap(), clean);
        }
        let at = |size| clean.asked_for(Kind::Allreduce, size).count();
        assert_eq!([65535, 65536, 1 << 20, (1 << 20) + 1].map(at), [0, 1, 1, 0]);
        assert_eq!(Kind::named("Alltoallv"), Some(Kind::AlltoallVarying));
        assert_ne!(clean.digest(), clean.clone().reproducible(true).digest());
        assert_ne!(clean.digest(), read("broadcast:binomial").unwrap().digest());
    }

    #[test]
    fn a_bad_rule_is_shown_with_what_would_be_right() {
        for (rule, remedy) in [
            ("ring", "COLLECTIVE:ALGORITHM"),
            ("allreduse:ring", "allreduce, reduce-scatter"),
            ("allreduce:rign", "doubling, ring"),
            ("barrier:ring", "of barrier: dissemination"),
            ("allreduce:ring:1M-4k", "upwards"),
            ("allreduce:ring:lots", "64k-1M"),
            ("alltoallv:pairwise:4k-", "without sizes"),
        ] {
            let error = read(&format!("scan:tree, {rule}")).unwrap_err();
            assert!(error.contains(&format!("{ALGORITHMS} is {rule:?}")), "{error}");
            assert!(error.contains(remedy), "{error}");
        }
    }
}
