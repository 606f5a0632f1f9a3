fn main() -> weftlink::Result<()> {
    let world = weftlink::init()?;
    let mut buffer = [0u8; 8];
    world.scope(|scope| {
        #[cfg(misuse)]
        let mut buffer = [0u8; 8];
        scope.recv(&mut buffer, 0, 0)?;
        Ok(())
    })
}
