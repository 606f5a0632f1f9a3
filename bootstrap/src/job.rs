//! Who this process is within its job, and where the ranks meet.

use std::net::SocketAddrV6;

use weftlink_transport::Ports;
use weftlink_transport::settings::{SettingError, Settings};

use crate::{Error, Secret};

/// The most ranks that a job may have.
pub const MAX_RANKS: usize = 1 << 20;

pub(crate) const RANK: &str = "WEFTLINK_RANK";
pub(crate) const SIZE: &str = "WEFTLINK_SIZE";
pub(crate) const ROOT: &str = "WEFTLINK_ROOT";

/// This process's place in a job.
#[derive(Clone, Debug)]
pub struct Job {
    /// This process's number, below `size`.
    pub rank: usize,
    /// The number of ranks, from 1 to [`MAX_RANKS`].
    pub size: usize,
    /// Where rank 0 listens, as `host:port` or `[IPv6]:port`. A job of one needs none.
    pub root: Option<String>,
    /// What every rank proves that it knows.
    pub secret: Secret,
    /// Where ranks may listen during start-up.
    pub ports: Ports,
}

impl Job {
    /// Reads `WEFTLINK_RANK`, `WEFTLINK_SIZE` and `WEFTLINK_ROOT`, and takes the user's secret.
    /// With none of the three set, the process is a job of one.
    ///
    /// # Errors
    /// If one is malformed or out of range, or only some are set, or the secret is refused.
    pub fn from_settings(settings: &Settings) -> Result<Self, Error> {
        let (rank, size) = read_place(settings)?.unwrap_or((0, 1));
        let secret = match size {
            1 => Secret::of_variable(settings)?.map_or_else(Secret::random, Ok)?,
            _ => Secret::of_user(settings)?,
        };
        Self::new((rank, size), secret, settings)
    }

    pub(crate) fn new(
        (rank, size): (usize, usize),
        secret: Secret,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let root = settings.text(ROOT)?.map(str::to_owned);
        check_values(None, None, root.as_deref())?;
        Ok(Self { rank, size, root, secret, ports: Ports::read(settings)? })
    }

    /// Where the ranks meet, or `None` for a job of one. Checks the fields, which anyone can set.
    pub(crate) fn meeting_place(&self) -> Result<Option<&str>, Error> {
        check_values(Some(self.rank), Some(self.size), self.root.as_deref())?;
        match &self.root {
            _ if self.size == 1 => Ok(None),
            Some(root) => Ok(Some(root)),
            None => Err(Error::Incomplete { missing: vec![ROOT] }),
        }
    }
}

/// Whether `weftlink run`, or someone by hand, has given this process the variables of a rank.
pub fn under_launcher(settings: &Settings) -> bool {
    [RANK, SIZE, ROOT].iter().any(|name| settings.text(name) != Ok(None))
}

/// The rank and size that the variables give, if any is set.
pub(crate) fn read_place(settings: &Settings) -> Result<Option<(usize, usize)>, Error> {
    let rank = settings.parse(RANK, "a whole number, from 0", |text| text.parse().ok())?;
    let size = settings.parse(SIZE, &size_range(), |text| text.parse().ok())?;
    let root = settings.text(ROOT)?;
    check_values(rank, size, root)?;
    let has_root = size == Some(1) || root.is_some();
    let given = [(RANK, rank.is_some()), (SIZE, size.is_some()), (ROOT, has_root)];
    let missing: Vec<_> =
        given.into_iter().filter_map(|(name, given)| (!given).then_some(name)).collect();
    if under_launcher(settings) && !missing.is_empty() {
        return Err(Error::Incomplete { missing });
    }
    Ok(rank.zip(size))
}

/// Checks the values that are given, against each other too.
fn check_values(
    rank: Option<usize>,
    size: Option<usize>,
    root: Option<&str>,
) -> Result<(), SettingError> {
    match (rank, size, root) {
        (_, Some(size), _) if !(1..=MAX_RANKS).contains(&size) => {
            Err(SettingError::new(SIZE, size, size_range()))
        }
        (Some(rank), Some(size), _) if rank >= size => {
            Err(SettingError::new(RANK, rank, format_args!("below {SIZE}, which is {size}")))
        }
        (_, _, Some(root)) if !is_host_and_port(root) => Err(SettingError::new(
            ROOT,
            root,
            "host:port or [IPv6]:port, with a port from 1 to 65535",
        )),
        _ => Ok(()),
    }
}

pub(crate) fn size_range() -> String {
    format!("a whole number from 1 to {MAX_RANKS}")
}

fn is_host_and_port(root: &str) -> bool {
    let Some((host, port)) = root.rsplit_once(':') else { return false };
    let is_name = !host.is_empty()
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (is_name || root.parse::<SocketAddrV6>().is_ok()) && matches!(port.parse::<u16>(), Ok(1..))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "WEFTLINK_SECRET";
    const TEXT: &str = "a secret that is long enough";

    fn settings(values: [&str; 4]) -> Settings {
        let mut settings = Settings::default();
        for (name, value) in [RANK, SIZE, ROOT, SECRET].into_iter().zip(values) {
            settings.set(name, value);
        }
        settings
    }

    fn read(values: [&str; 4]) -> Result<Job, Error> {
        Job::from_settings(&settings(values))
    }

    #[test]
    fn all_four_are_read() {
        for root in ["node-1.example:29500", "10.0.0.1:1", "[::1]:65535", "[fe80::1%2]:80"] {
            let job = read([" 2", "3\r", root, TEXT]).unwrap();
            assert_eq!((job.rank, job.size, job.root.as_deref()), (2, 3, Some(root)));
            assert_eq!(job.secret.sign(&[]), Secret::new(TEXT).unwrap().sign(&[]));
            assert!(!format!("{job:?}").contains(TEXT));
        }
    }

    #[test]
    fn a_job_of_one_needs_no_root_or_secret() {
        for values in [["", "", "", ""], ["0", "1", "", ""], ["", "", "", TEXT]] {
            let job = read(values).unwrap();
            assert_eq!((job.rank, job.size, job.root), (0, 1, None));
            let is_given = job.secret.verify(&[], &Secret::new(TEXT).unwrap().sign(&[]));
            assert_eq!(is_given, values[3] == TEXT);
            assert_eq!(under_launcher(&settings(values)), values[0] == "0");
        }
    }

    #[test]
    fn without_a_secret_the_key_file_is_made_and_used() {
        let (home, mut settings) = (tempfile::tempdir().unwrap(), settings(["1", "2", "a:1", ""]));
        settings.set("WEFTLINK_KEY_FILE", home.path().join("key"));
        let job = Job::from_settings(&settings).unwrap();
        let key = std::fs::read_to_string(home.path().join("key")).unwrap();
        assert_eq!(job.secret.sign(&[]), Secret::new(&key).unwrap().sign(&[]));
    }

    #[test]
    fn missing_variables_are_named() {
        for (values, missing) in [
            (["0", "", "", ""], vec![SIZE, ROOT]),
            (["", "", "a:1", TEXT], vec![RANK, SIZE]),
            (["1", "2", "", TEXT], vec![ROOT]),
            (["", "1", "", ""], vec![RANK]),
        ] {
            assert_eq!(read(values).unwrap_err(), Error::Incomplete { missing });
        }
    }

    #[test]
    fn bad_values_are_named() {
        let roots = ["a", "a:", ":1", "a:0", "a:65536", "::1:80", "[a]:1", "tcp://a:1", "a b:1"];
        let cases = [(0, "2"), (0, "-1"), (0, "one"), (1, "0"), (1, "1048577"), (1, "2.0")];
        for (index, value) in cases.into_iter().chain(roots.map(|root| (2, root))) {
            let mut values = ["1", "2", "a:1", TEXT];
            values[index] = value;
            let message = read(values).unwrap_err().to_string();
            let start = format!("{} is {value:?}", [RANK, SIZE, ROOT][index]);
            assert!(message.starts_with(&start), "{message}");
        }
        assert_eq!(read(["1", "2", "a:1", "short"]).unwrap_err(), Error::ShortSecret);
    }
}
