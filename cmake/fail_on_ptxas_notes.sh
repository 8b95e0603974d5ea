# A compiler launcher: sh fail_on_ptxas_notes.sh nvcc ARGUMENTS...
#
# ptxas reports serialised wgmma (C7510, C7512, C7514) and an ignored setmaxnreg (C7508) as info
# lines, which none of its options turns into errors. They all contain the phrase below.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *"Potential Performance Loss"*)
    echo "error: ptxas serialised wgmma or ignored setmaxnreg; see its lines above" >&2
    exit 1
    ;;
esac
exit $status
