# Each stand-in in the folders beside this file reads it, and is then replaced by opcache or by the real program.
tools=${0%/*/*} name=${0##*/}
python=${_OPCACHE_PYTHON-}
case "$name $* " in
  which*[\ /]nvcc\ * | which*\ ninja\ * | which*cc\ * | which*++\ * | which*\ clang\ *) ;;
  which* | srun* | sbatch* | salloc*) python= ;;
esac
[ -x "$python" ] && exec "$python" "$tools/main.py" "$name" "$@"

rest=$PATH: PATH=
while [ -n "$rest" ]; do
  case ${rest%%:*} in "$tools"/*) ;; *) PATH=${PATH:+$PATH:}${rest%%:*} ;; esac
  rest=${rest#*:}
done
case $name in cc1*) unset COMPILER_PATH; name=$("$COLLECT_GCC" -print-prog-name="$name") ;; esac
exec "$name" "$@"
