//! The `weftlink` command.

fn main() {}
