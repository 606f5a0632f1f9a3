//! Which processes can share memory.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

/// Bytes that are equal for the processes that have the same kernel, network namespace and user,
/// and the same `label`. Neither the host's name nor the PID namespace matters.
pub fn identity(label: Option<&str>) -> io::Result<Vec<u8>> {
    let mut identity = fs::read("/proc/sys/kernel/random/boot_id")?;
    // They meet at abstract sockets, which belong to a network namespace.
    identity.extend(fs::metadata("/proc/thread-self/ns/net")?.ino().to_le_bytes());
    // Different users may each be root in a container of their own.
    let user = u64::from(rustix::process::geteuid().as_raw());
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    identity.extend(outside(user, &map).unwrap_or(user).to_le_bytes());
    identity.extend(label.unwrap_or_default().to_lowercase().bytes());
    Ok(identity)
}

/// The kernel's boot id and this thread's network namespace. Without `/proc` both are 0, so all
/// stacks look alike, and an unreachable one shows only on connecting.
pub fn network_stack() -> (u128, u64) {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    let boot = boot.and_then(|id| u128::from_str_radix(&id.trim().replace('-', ""), 16).ok());
    (boot.unwrap_or(0), fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino()))
}

/// A user's id outside the user namespace that has this map, as user_namespaces(7) lays it out.
fn outside(user: u64, map: &str) -> Option<u64> {
    map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(|number| number.parse::<u64>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        user.checked_sub(inside).filter(|&offset| offset < count).map(|offset| outside + offset)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_is_known_by_the_id_outside_its_container() {
        let rootless = "         0       1000          1\n         1     100000      65536\n";
        let users = [0, 1, 65536, 65537].map(|user| outside(user, rootless));
        assert_eq!(users, [Some(1000), Some(100_000), Some(165_535), None]);
        assert_eq!(outside(1000, "0 0 4294967295\n"), Some(1000));
    }
}
