# cmake -DNM=... -DFILES=... -DFLAGS=... -DALLOWED=<regex> -P check_symbols.cmake
# Fails unless the files define at least one external symbol, and only ones that match ALLOWED.
execute_process(COMMAND ${NM} ${FLAGS} --extern-only --defined-only --just-symbols ${FILES}
                OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" symbols "${listing}")
if(NOT symbols)
  message(FATAL_ERROR "${FILES} defines no symbols")
endif()
list(FILTER symbols EXCLUDE REGEX "${ALLOWED}")
if(symbols)
  message(FATAL_ERROR "${FILES} also defines: ${symbols}")
endif()
