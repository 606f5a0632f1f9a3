//! Hosts on which the backend cannot run, and how it chooses on those where it can.

use weftlink_transport::{Access, Backend, Error, ErrorKind, MemoryKind, Usage};
use weftlink_transport_urma::Urma;

use crate::build::RELEASES;
use crate::host::{self, BONDING, NEWEST};
use crate::node::assert_says;

fn refusal(settings: &[(&str, &str)]) -> Error {
    let mut options = host::options();
    settings.iter().for_each(|(name, value)| options.settings.set(name, value));
    Urma.open_preferred(&options).err().expect("it should not have opened")
}

fn assert_unavailable(settings: &[(&str, &str)], parts: &[&str]) {
    let error = refusal(settings);
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_says(&error, parts);
}

#[test]
fn no_library() {
    let library = "WEFTLINK_URMA_LIBRARY";
    assert_unavailable(&[(library, "/absent/urma.so")], &["cannot load liburma", "UMDK", library]);
    assert_unavailable(&[(library, "libc.so.6")], &["libc.so.6 is not liburma"]);
}

#[test]
fn an_unsupported_release() {
    host::run("lts_24_12", &[], || assert_unavailable(&[], &["unsupported release", "v25.12.0"]));
}

#[test]
fn no_provider_no_device_and_no_permission() {
    for release in RELEASES {
        for (host, parts) in [
            ("no-provider", ["no provider", "liburma-udma.so"]),
            ("no-device", ["no device", "urma_admin show"]),
            ("no-permission", ["no permission to use udma0", "/dev/uburma/udma0"]),
        ] {
            host::run(release, &[("URMA_STAND_IN_HOST", host)], || {
                // The second time finds the library loaded.
                (0..2).for_each(|_| assert_unavailable(&[], &parts));
            });
        }
    }
}

#[test]
fn malformed_settings_are_named() {
    for (name, value) in [
        ("WEFTLINK_URMA_MODE", "um"),
        ("WEFTLINK_URMA_TP", "1"),
        ("WEFTLINK_URMA_EID_INDEX", "-1"),
        ("WEFTLINK_URMA_PRIORITY", "16"),
        ("WEFTLINK_URMA_ACK_TIMEOUT", "32"),
    ] {
        let error = refusal(&[(name, value)]);
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert_says(&error, &[name, value, "must be"]);
    }
}

#[test]
fn settings_that_the_device_cannot_meet_are_named() {
    host::run(NEWEST, &[BONDING], || {
        assert_unavailable(&[("WEFTLINK_URMA_EID_INDEX", "900")], &["no EID of that index"]);
        assert_unavailable(
            &[("WEFTLINK_URMA_MODE", " Rc\r\n"), ("WEFTLINK_URMA_TP", "CTP")],
            &["bonding_dev_0 offers only RM over CTP, RC over RTP"],
        );
    });
    host::run(NEWEST, &[("URMA_STAND_IN_DEPTH", "8")], || {
        assert_unavailable(&[], &["max_jfr_depth of 8"]);
    });
}

#[test]
fn each_release_is_told_apart_and_labelled_as_a_stand_in() {
    let expected = [
        ("v25.12.0", "RM over RTP"),
        ("v25.12.0.B081", "RM over CTP"),
        ("00cc16f1", "RM over CTP"),
    ];
    for (release, (name, scheme)) in RELEASES.into_iter().zip(expected) {
        host::run(release, &[("URMA_STAND_IN_DEVICES", "udma1,udma0")], || {
            let _open = Urma.open_preferred(&host::options()).unwrap();
            host::inject("port-down udma1");
            let [first, second] = Urma.devices(&host::options()).unwrap().try_into().unwrap();
            assert_eq!((first.name.as_str(), &first.usage), ("udma0", &Usage::ByDefault));
            let text = first.description;
            assert!(text.contains("STAND-IN") && text.contains(scheme), "{text}");
            assert!(text.ends_with(&format!("UMDK {name}")), "{text}");
            assert!(matches!(second.usage, Usage::Never(why) if why.contains("udma1 is down")));
        });
    }
}

#[test]
fn a_bonding_device_makes_way_for_its_members() {
    host::run(NEWEST, &[("URMA_STAND_IN_DEVICES", "udma0,bonding_dev_0")], || {
        let [bonding, member] = Urma.devices(&host::options()).unwrap().try_into().unwrap();
        assert_eq!((&bonding.usage, &member.usage), (&Usage::IfListed, &Usage::ByDefault));
        assert!(bonding.description.contains("RM over CTP with bonding"), "{bonding:?}");
    });
}

#[test]
fn b081_has_no_atomics_on_a_bonding_device() {
    for release in RELEASES {
        host::run(release, &[BONDING], || {
            let transport = Urma.open_preferred(&host::options()).unwrap();
            let access = transport.remote_access(&MemoryKind::Host);
            assert_eq!(access.contains(Access::ATOMIC), release != "b081");
        });
    }
}
