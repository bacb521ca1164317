#!/bin/sh
# enroot.sh IMAGE [FOLDER]: a stand-in for enroot. It gives IMAGE the mounts in mounts.d, and then an empty FOLDER.
set -eu
PATH=/usr/bin
mount --rbind /dev "$1/dev"
mount --rbind /proc "$1/proc"
cat /etc/enroot/mounts.d/*.fstab 2>/dev/null | grep -v '^#' | while read -r from to _ options; do
    case ,$options, in
    *,x-create=file,*) install -D /dev/null "$1$to" ;;
    *,x-create=dir,*) mkdir -p "$1$to" ;;
    esac
    [ -e "$from" ] || case ,$options, in *,nofail,*) continue ;; esac
    mount -o "$options" "$from" "$1$to"
done
[ $# = 1 ] || mount -t tmpfs none "$1$2"
