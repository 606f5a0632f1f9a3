//! Which port a transport uses.

use std::cmp::Reverse;

use weftlink_transport::{Error, ErrorKind, Result};

use crate::port::Port;

/// The value of `WEFTLINK_DEVICES`, whose syntax is that of `NCCL_IB_HCA`.
#[derive(Clone, Debug)]
pub(crate) struct Filter {
    text: String,
    excludes: bool,
    /// Whether a name is whole. Otherwise it is a prefix.
    exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl Filter {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let list = text.strip_prefix('^');
        let (excludes, list) = (list.is_some(), list.unwrap_or(text));
        let (exact, list) = list.strip_prefix('=').map_or((false, list), |list| (true, list));
        let entry = |entry: &str| {
            let (name, port) = match entry.trim().split_once(':') {
                Some((name, port)) => (name, Some(port.parse().ok()?)),
                None => (entry.trim(), None),
            };
            (!name.is_empty() && !name.contains(['^', '=', ' '])).then(|| (name.to_owned(), port))
        };
        let entries = list.split(',').map(entry).collect::<Option<_>>()?;
        Some(Self { text: text.to_owned(), excludes, exact, entries })
    }

    /// How much a port is wanted, lowest first, unless it is not allowed.
    fn preference(&self, device: &str, port: u8) -> Option<(usize, bool)> {
        let position = self.entries.iter().position(|(name, number)| {
            let is_named = if self.exact { device == name } else { device.starts_with(name) };
            is_named && number.is_none_or(|number| number == port)
        });
        if self.excludes {
            return position.is_none().then_some((0, false));
        }
        // Whoever asks for mlx5_1 would rather have that than mlx5_10.
        position.map(|position| (position, self.entries[position].0 != device))
    }

    /// The allowed ports, best first. It fails unless that one is usable.
    pub(crate) fn rank(filter: Option<&Self>, mut ports: Vec<Port>) -> Result<Vec<Port>> {
        let preference = |port: &Port| {
            filter.map_or(Some((0, false)), |filter| filter.preference(&port.device, port.number))
        };
        let all = ports.iter().map(Port::name).collect::<Vec<_>>().join(", ");
        ports.retain(|port| preference(port).is_some());
        ports.sort_by_cached_key(|port| {
            let merit = (port.megabits, port.is_infiniband());
            (port.route().is_err(), preference(port), Reverse(merit), port.name())
        });
        let cause = match (ports.first(), filter) {
            (Some(best), _) if best.route().is_ok() => return Ok(ports),
            (None, Some(Self { text, .. })) => format!(
                "WEFTLINK_DEVICES is {text:?}, which allows none of this host's RDMA ports; \
                 name one of {all}"
            ),
            _ => {
                let flaws = ports.iter().filter_map(|port| port.route().err());
                flaws.map(|flaw| flaw.to_string()).collect::<Vec<_>>().join("; ")
            }
        };
        Err(Error::new(ErrorKind::Unavailable, cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(text: &str) -> String {
        let filter = Filter::parse(text).unwrap();
        let ports = [("mlx5_10", 1), ("mlx5_1", 1), ("mlx5_1", 2), ("rxe0", 1)];
        let mut ports: Vec<_> = ports
            .into_iter()
            .filter_map(|(name, port)| Some((filter.preference(name, port)?, name, port)))
            .collect();
        ports.sort_by_key(|(preference, ..)| *preference);
        ports.iter().map(|(_, name, port)| format!("{name}:{port}")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn lists_include_and_exclude() {
        assert_eq!(allowed("rxe0, mlx5_1:2"), "rxe0:1 mlx5_1:2");
        assert_eq!(allowed("mlx5_1"), "mlx5_1:1 mlx5_1:2 mlx5_10:1");
        assert_eq!(allowed("=mlx5_1"), "mlx5_1:1 mlx5_1:2");
        assert_eq!(allowed("^mlx5"), "rxe0:1");
        assert_eq!(allowed("^=mlx5_1:1,rxe0"), "mlx5_10:1 mlx5_1:2");
        assert_eq!(allowed("eth0"), "");
    }

    #[test]
    fn malformed_lists_are_refused() {
        for text in ["^", "a,,b", "a:", "a:x", "a:256", ":1", "a,^b", "a b"] {
            assert!(Filter::parse(text).is_none(), "{text}");
        }
    }
}
