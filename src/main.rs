fn main() -> std::process::ExitCode {
    palacefs::main()
}
