fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let mut data = vec![0u8; 8];
    #[cfg(misuse)]
    let data = &mut data;
    world.start(&weftlink::Collective::<u8>::broadcast(0), data).wait().0
}
